"""The limits of a launch on an H100, as CuPy meets them. The emulator runs this file too."""

import pytest

KiB = 1024


@pytest.fixture
def kernel():
    import cupy

    return cupy.RawKernel('extern "C" __global__ void idle() {}', "idle")


def is_refused(reason):
    return pytest.raises(RuntimeError, match=f"CUDA_ERROR_INVALID_VALUE: .*{reason}")


@pytest.mark.parametrize(
    ("grid", "block", "reason"),
    [
        ((1,), (2048,), r"its block is \(2048, 1, 1\)"),
        ((1,), (1, 1, 65), r"its block is \(1, 1, 65\)"),
        ((1,), (33, 32), "1056 threads in a block, of at most 1024"),
        ((2**31,), (1,), r"its grid is \(2147483648, 1, 1\)"),
        ((1, 2**16), (1,), r"its grid is \(1, 65536, 1\)"),
        ((1, 1, 2**16), (1,), r"its grid is \(1, 1, 65536\)"),
    ],
)
def test_a_shape_past_the_limits_is_refused(kernel, grid, block, reason):
    with is_refused(f"the kernel idle cannot be launched: .*{reason}"):
        kernel(grid, block, ())


def test_a_kernel_must_ask_for_more_than_48_kib_of_shared_memory(kernel):
    kernel((1, 2**16 - 1), (1,), (), shared_mem=48 * KiB)
    with is_refused(f"dynamic shared memory, of at most {48 * KiB}"):
        kernel((1,), (1,), (), shared_mem=48 * KiB + 1)
    kernel.max_dynamic_shared_size_bytes = 227 * KiB
    kernel((1,), (16, 1, 64), (), shared_mem=227 * KiB)
    with is_refused(f"a block cannot have {228 * KiB} B"):
        kernel.max_dynamic_shared_size_bytes = 228 * KiB
