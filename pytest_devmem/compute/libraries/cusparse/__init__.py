"""cuSPARSE, at the level of CuPy's wrapper: its generic API, and what remains of the legacy one."""
