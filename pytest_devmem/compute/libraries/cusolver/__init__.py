"""cuSOLVER, at the level of CuPy's wrapper, and the C functions that CuPy's own loops call."""
