"""The errors of the simulated driver."""

# The runtime gives those from 700 on, which kernels and captures cause, the same numbers.
ERRORS = {
    "INVALID_VALUE": 1,
    "INVALID_PTX": 218,
    "FILE_NOT_FOUND": 301,
    "NOT_FOUND": 500,
    "ILLEGAL_ADDRESS": 700,
    "ASSERT": 710,
    "LAUNCH_FAILED": 719,
    "STREAM_CAPTURE_INVALIDATED": 901,
    "STREAM_CAPTURE_IMPLICIT": 906,
}


def driver_error(name: str, detail: object) -> Exception:
    """CuPy's CUDADriverError. Its own constructor would ask the real driver for the text."""
    from cupy_backends.cuda.api.driver import CUDADriverError

    error: Exception = CUDADriverError.__new__(CUDADriverError)
    error.args = (f"CUDA_ERROR_{name}: {detail}",)
    error.status = ERRORS[name]  # type: ignore[attr-defined]
    return error
