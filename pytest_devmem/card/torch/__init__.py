"""Attaches the simulated card to PyTorch's CUDA build."""
