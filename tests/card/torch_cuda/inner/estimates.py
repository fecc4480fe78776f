"""Run on a card of 1 GiB."""

import gc

import pytest
import torch

MiB = 2**20


@pytest.fixture(autouse=True)
def empty_cache():
    gc.collect()
    torch.cuda.empty_cache()


def transform(mib):
    """The input and the output take `mib` each, and so does the estimate of the workspace."""
    torch.fft.fft(torch.empty(mib // 8, MiB, dtype=torch.complex64, device="cuda"))


@pytest.mark.max_peak("64 GiB")
def test_skipped_full_only_by_the_estimate():  # says: an estimate ran out of memory
    transform(400)


def test_skipped_full_under_a_fraction():  # says: an estimate ran out of memory
    torch.cuda.set_per_process_memory_fraction(0.25)
    try:
        transform(96)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_passed_a_certain_error_is_expected():
    with pytest.raises(torch.OutOfMemoryError):
        transform(520)


def test_skipped_a_cached_plan_is_named(devmem):  # says: the workspace of cuFFT
    transform(8)
    with devmem.max_peak("20 MiB"):
        transform(8)


@pytest.mark.parametrize("query", ["cuda.mem_get_info", "accelerator.get_memory_info"])
@pytest.mark.max_peak("1 GiB")
def test_passed_a_card_given_by_its_usable_memory_has_no_context_to_doubt(query):
    package, name = query.split(".")
    torch.cuda.init()
    free, _ = getattr(getattr(torch, package), name)()
    torch.empty(free // 2, dtype=torch.uint8, device="cuda")


@pytest.mark.max_peak("1 MiB")
def test_passed_a_message_that_tells_the_free_memory():
    with pytest.raises(torch.OutOfMemoryError, match="is free"):
        torch.empty(2**30, device="cuda")
    torch.empty(MiB, dtype=torch.uint8, device="cuda")


def test_passed_a_convolution_leaves_no_fit_in_doubt(devmem):
    def work(n):
        ones = torch.empty(1, 1, 8, 8, device="cuda")
        torch.nn.functional.conv2d(ones, ones)
        del ones
        torch.empty(n * 64 * MiB, dtype=torch.uint8, device="cuda")

    assert devmem.largest_fit(work, within="520 MiB") == 8
