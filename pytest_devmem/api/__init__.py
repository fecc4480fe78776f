"""What tests and scripts call. Nothing here imports pytest."""
