"""CUDA's rule on sticky errors: after a kernel faults, every later call fails with its error.

`--devmem-emulate` does not follow it: there a fault fails only its own test. The rule is for
running code that has to survive a fault on a real card.
"""

from collections.abc import Collection
from typing import Any, final

from pytest_devmem.card.cupy.kernels import ERRORS, driver_error
from pytest_devmem.card.simulated import StandIn
from pytest_devmem.compute.kernels.module import KernelError

_QUERIES = ("streamQuery", "eventQuery")  # CuPy gives their status, and raises nothing.


@final
class StickyErrors:
    """Pass its `wrap` to `start_emulation`.

    The launch that faults succeeds, since on a card it returns before its kernel runs. CUDA
    promises only that further work fails, and is silent on calls that do no work, such as
    `getDevice`. All of those fail here too, unless they are named in `spared`.
    """

    def __init__(self) -> None:
        self.spared: Collection[str] = ()
        self._fault: tuple[str, str] | None = None  # the error's name, and what the kernel did

    def clear(self) -> None:
        """Forgets the fault, which on a card takes a new process."""
        self._fault = None

    def wrap(self, api: Any, name: str, stand_in: StandIn) -> StandIn:
        if "Version" in name:  # These ask the library, and not the card.
            return stand_in

        def call(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            if self._fault and name not in self.spared:
                error, detail = self._fault
                if name in _QUERIES:
                    return ERRORS[error]
                if hasattr(api, "CUDARuntimeError"):
                    raise api.CUDARuntimeError(ERRORS[error])
                raise driver_error(error, detail)
            try:
                return stand_in(*args, **kwargs)
            except KernelError as fault:
                self._fault = _name_of(fault), str(fault)
                return None

        return call


def _name_of(fault: KernelError) -> str:
    if "the assertion" in str(fault):
        return "ASSERT"
    return "ILLEGAL_ADDRESS" if "illegal address" in str(fault) else "LAUNCH_FAILED"
