"""NVIDIA's wheels that CuPy needs on the emulator, and the files in them."""

import importlib.metadata
from pathlib import Path

# The wheels of the compiler and of the runtime's headers, by CUDA's major version.
COMPILERS = {
    12: ("nvidia-cuda-nvrtc-cu12", "nvidia-cuda-runtime-cu12"),
    13: ("nvidia-cuda-nvrtc", "nvidia-cuda-runtime"),
}
CURAND = "nvidia-curand-cu12"


def file_in(wheel: str, pattern: str) -> Path:
    """Raises PackageNotFoundError if the wheel is not installed, or has no such file."""
    distribution = importlib.metadata.distribution(wheel)
    for file in distribution.files or ():
        if file.match(pattern):
            return Path(str(distribution.locate_file(file)))
    raise importlib.metadata.PackageNotFoundError(wheel)
