"""Sizes, devices, windows, measurements and budgets. Knows no array library."""
