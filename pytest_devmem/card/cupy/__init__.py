"""Attaches the stock CuPy wheel to the simulated card."""
