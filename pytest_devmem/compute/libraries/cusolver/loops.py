"""For a batch of SVDs or QRs, CuPy calls cuSOLVER in a loop in C, once for each matrix."""

import threading
from typing import final

from pytest_devmem.card.simulated import StandIn
from pytest_devmem.compute.libraries.runner import Runner

# The trampolines' codes for the arguments. Each list starts with the handle and ends with `info`.
LOOP_ARGUMENTS = {
    "gesvd": "piiiipippipipipp",
    "geqrf": "piipippip",
    "orgqr": "piiipippip",
    "ungqr": "piiipippip",
}
_INFO_BYTES = 4


class _Progress(threading.local):
    next_info = 0  # where the loop's next call will report
    end_of_matrices = 0
    last_matrix = 0
    computed = False


@final
class Loop:
    """Applies the limit to a whole batch, at its first matrix.

    One matrix is small even where the batch is huge. Judged one by one, all would be computed.
    """

    def __init__(self, runner: Runner, routine: StandIn, codes: str) -> None:
        self._runner, self._routine = runner, routine
        self._pointers = [index for index, code in enumerate(codes) if code == "p"][1:]
        self._progress = _Progress()

    def step(self, *arguments: int) -> None:
        """Stands in for the C function."""
        progress, a, info = self._progress, arguments[self._pointers[0]], arguments[-1]
        if info != progress.next_info or not progress.last_matrix < a < progress.end_of_matrices:
            self._begin([arguments[index] for index in self._pointers])
        progress.last_matrix, progress.next_info = a, info + _INFO_BYTES
        if progress.computed:
            self._routine(*arguments)

    def _begin(self, pointers: list[int]) -> None:
        """Each pointer leads to an array that CuPy made for this batch."""
        arrays = list(map(self._runner.rest_of_block, pointers))
        progress = self._progress
        progress.end_of_matrices, progress.computed = pointers[0] + arrays[0].size, False
        self._runner.run(lambda: setattr(progress, "computed", True), updates=arrays)
