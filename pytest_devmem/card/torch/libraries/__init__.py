"""Stand-ins for cuDNN, cuFFT, cuSOLVER, cuSPARSE and MAGMA. They only size workspaces."""

from pytest_devmem.card.cards import Card
from pytest_devmem.card.torch.calls import Calls
from pytest_devmem.card.torch.libraries import (
    cudnn_backend,
    cudnn_layers,
    cufft,
    cusolver,
    cusparse,
    magma,
)


def install(calls: Calls, card: Card) -> None:
    """Adds the rules for these libraries."""
    calls.keep("cudnnGetVersion cudnnGetCudartVersion cudnnGetProperty")
    calls.makes_handle("cudnnCreate")
    calls.succeed("cudnnDestroy cudnnSetStream")
    calls.writes("cudnnGetStream", 1, bytes(8))
    cudnn_backend.install(calls, card)
    cudnn_layers.install(calls, card)
    cufft.install(calls)
    cusolver.install(calls)
    cusparse.install(calls)
    magma.install(calls)
