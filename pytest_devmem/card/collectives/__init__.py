"""NCCL on the simulated card: what its calls move between ranks, and the memory that it takes."""
