"""The card's attributes and memory, and the libraries' versions."""

SETUP = """
import importlib.metadata, platform
import cupy as cp
from cupy_backends.cuda.api import runtime

def attributes(numbers):
    found = {}
    for name, number in numbers.items():
        try:
            found[name] = runtime.deviceGetAttribute(number, 0)
        except Exception:  # Some numbers are reserved, and others are newer than the driver.
            pass
    return found

named = {name[11:]: n for name, n in vars(runtime).items() if name.startswith("cudaDevAttr")}

def packages():
    found = {str(each.name).lower(): each.version for each in importlib.metadata.distributions()}
    wanted = ("cupy", "cuda", "nvidia", "nvmath", "torch", "numpy", "scipy", "pytest")
    return {name: version for name, version in found.items() if name.startswith(wanted)}
"""
_LIBS = "from cupy_backends.cuda.libs import"
ATTRIBUTES = "attributes(named)"
QUERIES = [
    "runtime.memGetInfo()",  # It comes first, when the card holds nothing but the context.
    ATTRIBUTES,
    "attributes({str(n): n for n in range(1, 200)})",  # CuPy has no names for the newest.
    "runtime.getDeviceProperties(0)",
    "runtime.driverGetVersion()",
    "runtime.runtimeGetVersion()",
    # Each imports its own library, so that one that does not load costs only its version.
    f"{_LIBS} cublas; cublas.getVersion(cp.cuda.device.get_cublas_handle())",
    f"{_LIBS} cusparse; cusparse.getVersion(cp.cuda.device.get_cusparse_handle())",
    f"{_LIBS} cusolver; cusolver._getVersion()",
    f"{_LIBS} curand; curand.getVersion()",
    f"{_LIBS} nvrtc; nvrtc.getVersion()",
    "from cupy.cuda import cufft; cufft.getVersion()",
    "from cupy.cuda import cub; cub.get_build_version()",
    "from cupy.cuda import thrust; thrust.get_build_version()",
    "platform.python_version()",
    "packages()",
]
