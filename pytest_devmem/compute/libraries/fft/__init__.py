"""cuFFT, behind both CuPy's own plans and nvmath-python's."""
