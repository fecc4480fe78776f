"""Models of the scratch memory that NVIDIA's compiled libraries ask for."""
