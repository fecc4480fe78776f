"""The private parts of CuPy and Linux that the backends patch, and what happens without them."""

import gc
import platform
import weakref

import pytest

# A seccomp filter, as a sandbox sets one. It refuses to make a single page writable.
SANDBOX = """
import ctypes, errno, mmap, struct
import cupy, numpy, torch

LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
NUMBER, SIZE, PROTECTION = 0, 24, 32  # offsets in seccomp_data
MPROTECT, REFUSE, ALLOW = 10, 0x50000 | errno.EPERM, 0x7FFF0000
NO_NEW_PRIVILEGES, SECCOMP, FILTER = 38, 22, 2
steps = [
    (LOAD, 0, 0, NUMBER), (JUMP_IF_EQUAL, 0, 5, MPROTECT),
    (LOAD, 0, 0, SIZE), (JUMP_IF_EQUAL, 0, 3, mmap.PAGESIZE),
    (LOAD, 0, 0, PROTECTION), (JUMP_IF_EQUAL, 0, 1, mmap.PROT_READ | mmap.PROT_WRITE),
    (RETURN, 0, 0, REFUSE), (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
assert not prctl(NO_NEW_PRIVILEGES, ctypes.c_ulong(1), zero, zero, zero)
assert not prctl(SECCOMP, ctypes.c_ulong(FILTER), struct.pack("HP", len(steps), ctypes.addressof(code)))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the filter has x86's number of a call")
def test_where_mprotect_is_refused_budgets_are_unmeasured(run, pytester):
    pytest.importorskip("torch")
    pytester.makepyfile(sandbox=SANDBOX)
    source = """
        import torch

        def test_passed_the_libraries_work():
            assert np.ones(3).sum() == torch.ones(3).sum() == 3

        @pytest.mark.parametrize("device", ["CPU", "GPU"])
        def test_failed_budget(devmem, device):  # says: could not start: mprotect was refused
            with devmem.max_peak("1 GiB", device=device):
                np.ones(3)
    """
    run(source, "-p", "sandbox").assert_named_outcomes()


@pytest.mark.parametrize(
    ("name", "result"), [("memcpy", 0), ("memcpyAsync", 0), ("memcpy2DAsync", None)]
)
def test_transfers_are_unmeasured_if_one_hook_does_not_take(run, pytester, name, result):
    pytester.makepyfile(
        one_hook_short=f"""
        from pytest_devmem.backends.cupy import private

        def all_but_one(module, name, target, intercept=private.intercept):
            return {result} if name == {name!r} else intercept(module, name, target)

        private.intercept = all_but_one
    """
    )
    source = """
        @pytest.mark.max_transfer("1 GiB")
        def test_failed_transfer():  # says: CuPy's copies cannot be observed
            cp.asarray(np.ones(3))

        @pytest.mark.max_peak(512)
        def test_passed_peak():
            cp.asarray(np.ones(3))
    """
    run(source, "-p", "one_hook_short", cupy=True).assert_named_outcomes()


def test_a_memoized_array_can_be_dropped(cp):
    """This fails on a release that hides the list of `memoize`'s caches elsewhere."""
    from pytest_devmem.backends.cupy import caches

    drop_new_arrays = caches.mark()
    table = weakref.ref(cp.memoize(for_each_device=True)(lambda: cp.empty(3))())
    gc.collect()
    assert table() is not None
    drop_new_arrays()
    assert table() is None


@pytest.mark.parametrize("kind", ["ufunc", "elementwise", "reduction", "raw", "fused"])
def test_each_kind_of_kernel_is_built_again_once_unloaded(cp, dm, kind):
    """This fails on a release that renames a kernel's private cache."""
    x = cp.empty(8, "f4")
    raw = cp.RawKernel('extern "C" __global__ void k(float* x) {}', "k")
    kernel = {
        "ufunc": cp.sqrt,
        "elementwise": cp.ElementwiseKernel("T x", "T y", "y = x", "same"),
        "reduction": cp.ReductionKernel("T x", "T y", "x", "a + b", "y = a", "0", "total"),
        "raw": lambda x: raw((1,), (1,), (x,)),
        "fused": cp.fuse(lambda x: x * x + 1),
    }[kind]

    def programs_built():
        with dm.profile() as profile:
            kernel(x)
        return profile.programs.count

    kernel(x)
    assert programs_built() == 0
    dm.unload_programs()
    assert programs_built() >= 1  # CuPy 13 builds two for a reduction.
