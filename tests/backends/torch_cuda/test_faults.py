"""The backend's code for real cards, with the errors that PyTorch itself makes of CUDA's status."""

import pytest

pytestmark = pytest.mark.torch_cuda

PLUGIN = """
from pytest_devmem import _native
from pytest_devmem.card.start import start_dry_run
from pytest_devmem.card.torch.calls import Calls, set_word
from pytest_devmem.measure import runtime

card = {"status": 0, "free": 2**30}

def memory_info(free, total):
    set_word(free, card["free"])
    set_word(total, 2**30)
    return card["status"]

def attach_with_faults(*args, attach=_native.attach_to_torch):
    Calls().serve("cudaMemGetInfo", memory_info)
    Calls().serve("cudaDeviceSynchronize", lambda: card["status"])
    attach(*args)

_native.attach_to_torch = attach_with_faults
start_dry_run()
runtime.install(runtime.current()._replace(cards=None))
"""


def test_a_fault_changes_no_tests_end(run, pytester):
    pytester.makepyfile(faulty_card=PLUGIN)
    source = """
        import torch
        from faulty_card import card

        def test_passed_it_starts_cuda():
            torch.ones(9, device="cuda")

        def test_passed_memory_outside_the_allocator():
            torch.ones(9, device="cuda")
            card["free"] -= 6 * MiB + torch.cuda.memory_reserved()

        def test_failed_with_its_own_message():  # says: its own message
            card["status"] = 700
            with pytest.raises(RuntimeError, match="illegal memory access"):
                torch.cuda.mem_get_info()
            pytest.fail("its own message")

        @pytest.mark.max_leak(0)
        def test_passed_on_the_host():
            torch.ones(9)

        def test_failed_with_cudas_error():  # says: illegal memory access
            torch.cuda.synchronize()
    """
    result = run(source, "-p", "faulty_card", "--devmem-report", "--devmem-json=report.json")
    result.assert_named_outcomes()
    assert result.messages["test_failed_with_its_own_message"] == "Failed: its own message"
    assert "illegal memory access" in result.messages["test_failed_with_cudas_error"]
    outside = result.report()["test_passed_memory_outside_the_allocator"]["outside"]
    assert outside == {"GPU:0": 6 * 2**20}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("builds._OLDEST = builds._NEWEST = '2.0'", "is not supported (2.0 to 2.0 are"),
        (
            "cuda._AFTER_ALLOCATE = '_ZN3c109Allocator5cloneEPKvm'",
            "native allocator cannot be observed in this build",
        ),
    ],
    ids=["another version", "another layout"],
)
def test_an_unknown_allocator_is_left_alone(run, pytester, change, cause):
    """The wheel stays as it is, and the backend is made to expect another."""
    expecting_another = f"""
from pytest_devmem.backends.torch import TorchBackend, builds

def start_expecting_another(self, start=TorchBackend.start):
    from pytest_devmem.backends.torch import cuda
    {change}
    start(self)

TorchBackend.start = start_expecting_another
"""
    pytester.makepyfile(faulty_card=PLUGIN + expecting_another)
    source = f"""
        import torch
        from pytest_devmem import _native

        @pytest.mark.max_peak(512)
        def test_passed_on_the_host():
            torch.empty(9)

        @pytest.mark.parametrize("device", [None, "GPU:0"])
        def test_failed_on_the_card(devmem, device):  # says: {cause}
            with devmem.max_peak("1 GiB", device=device):
                torch.ones(9, device="cuda")

        def test_passed_nothing_is_patched():
            assert not _native.torch_allocator_is_observed()
    """
    run(source, "-p", "faulty_card").assert_named_outcomes()
