"""The code that only a real card reaches, on the emulator. See `gpu/as_a_card.py`."""

import shutil
from pathlib import Path

import pytest

from pytest_devmem.measure import own_calls

FOLDER = Path(__file__).parents[1] / "gpu"
STICKY_ERRORS = Path(__file__).parents[2] / "tools" / "gpu" / "sticky.py"


@pytest.fixture
def as_a_card(emulate, run, pytester):
    for helper in (FOLDER / "as_a_card.py", FOLDER / "on_hardware.py", STICKY_ERRORS):
        shutil.copy(helper, pytester.path)

    def as_a_card(name, *args):
        shutil.copy(FOLDER / f"{name}.py", pytester.path / "test_it.py")
        return run(None, "-p", "as_a_card", "--devmem-json=report.json", *args)

    return as_a_card


def test_device_times_transfers_and_the_drivers_memory(as_a_card):
    result = as_a_card("card_only", "--devmem-report")
    result.assert_named_outcomes()
    outside = result.report()["test_passed_memory_outside_all_allocators"]["outside"]
    assert outside == {"GPU:0": 6 * 2**20}
    assert "the driver lost 6.00 MiB more" in result.out


def test_a_fault_changes_no_tests_end(as_a_card):
    result = as_a_card("after_a_fault", "--devmem-report", "--devmem-profile=out", "--devmem-save")
    result.assert_named_outcomes()


@pytest.mark.parametrize("text", ["CUDA error: misaligned address", "CUDA driver error: unknown"])
def test_pytorchs_errors_are_known_by_their_text(text):
    with own_calls.Ignored() as failure:
        raise RuntimeError(text)
    assert failure.message == text


@pytest.mark.parametrize("error", [RuntimeError("a bug"), ValueError("CUDA error")])
def test_other_errors_are_not_ignored(error):
    with pytest.raises(type(error)), own_calls.Ignored():
        raise error
