"""Asks the CUDA driver for its GPUs, in another process so that this one can still fork."""

import functools
import os
import sys

PROBE = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
if not cuda.cuInit(0) and not cuda.cuDeviceGetCount(ctypes.byref(count)):
    for device in range(count.value):
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, 256, device)
        memory = ctypes.c_size_t()
        cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        print(memory.value, name.value.decode())
"""


def real_gpus() -> list[str]:
    """The names of the GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
    return [line.partition(" ")[2] for line in _probe(os.environ.get("CUDA_VISIBLE_DEVICES"))]


def real_memory() -> int:
    """The total of the smallest of those, or 0 if there is none."""
    lines = _probe(os.environ.get("CUDA_VISIBLE_DEVICES"))
    return min((int(line.partition(" ")[0]) for line in lines), default=0)


@functools.cache
def _probe(visible: str | None) -> list[str]:
    if visible == "":
        return []
    import ctypes
    import subprocess

    try:
        ctypes.CDLL("libcuda.so.1")
        command = [sys.executable, "-I", "-S", "-c", PROBE]
        return subprocess.check_output(command, text=True, timeout=60).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
