"""MAGMA, which is linked into PyTorch. Most of its routines work partly on the host, on values."""

from pytest_devmem.card.torch.calls import Calls

# These only launch kernels. Their scratch memory does not come from PyTorch's allocator.
_BATCHED = "magma_?getrf_batched magma_?getrf_nopiv_batched magma_?[gp][eo]trs_batched"


def install(calls: Calls) -> None:
    """Adds the rules for the routines that PyTorch calls."""
    calls.leave_unsimulated("magma_?*_gpu magma_?*_batched magma_?geev")
    calls.succeed(_BATCHED)
