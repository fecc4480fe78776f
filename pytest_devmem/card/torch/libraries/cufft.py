"""cuFFT. PyTorch caches its plans, and allocates a plan's workspace for each transform."""

import ctypes
import struct

from pytest_devmem.card.torch.calls import Calls, set_word
from pytest_devmem.card.torch.libraries.sizes import for_plan, size_query
from pytest_devmem.card.workspaces.cufft import xt_plan


def _make_plan(
    rank: int, shape: int, source: int, target: int, batch: int, size: int, kind: int
) -> None:
    lengths = list((ctypes.c_int64 * rank).from_address(shape))
    set_word(size, for_plan(xt_plan(batch, lengths, source, target, kind)))


def install(calls: Calls) -> None:
    """Adds the rules for this library."""
    calls.writes("cufftCreate", 0, struct.pack("i", 1))  # Plans need not be told apart.
    arguments = "_ rank shape _ _ _ source _ _ _ target batch size kind"
    narrow = ("rank", "source", "target", "kind")
    calls.serve("cufftXtMakePlanMany", size_query(arguments, _make_plan, narrow))
    calls.succeed("cufftDestroy cufftSetAutoAllocation cufftSetStream cufftSetWorkArea cufftXtExec")
