"""Values for PyTorch's CUDA tensors.

Each op runs twice. Its real CUDA kernel runs first, and decides every allocation. If that launched
anything, the CPU's kernel then runs on the same memory and fills in the values.
"""
