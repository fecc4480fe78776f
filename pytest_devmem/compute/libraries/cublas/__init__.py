"""cuBLAS, at the level of CuPy's wrapper. Its matrices are column-major."""
