"""A dry run that computes values: CuPy's kernels and NVIDIA's libraries run on the CPU."""
