"""The dry run: CuPy's own code on a simulated CUDA runtime. Memory is addresses; no kernel runs."""
