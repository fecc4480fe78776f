"""A plugin that runs the code for real cards on the emulator: `pytest -p as_a_card`.

CuPy gets the emulated card, but pytest-devmem is told that nothing is simulated, so it asks the
driver for free memory and times ops with events. Errors are sticky. The figures of such a run
claim to be measured, so they are good for nothing but tests.
"""

from sticky import StickyErrors

from pytest_devmem import _native
from pytest_devmem.compute.start import start_emulation
from pytest_devmem.measure import runtime
from pytest_devmem.model.cards import CARDS

MILLISECONDS = {"launchKernel": 1, "malloc": 64, "moduleLoadData": 4096}


class Clock:
    """Gives events a time that passes only in the calls above, so every run has the same times.

    The card is always idle, so it reaches each event as soon as that is recorded.
    """

    def __init__(self):
        self.now, self.recorded = 0, {}

    def wrap(self, name, stand_in):
        if name == "eventElapsedTime":
            return lambda start, end: float(self.recorded[end] - self.recorded[start])

        def call(*args, **kwargs):
            self.now += MILLISECONDS.get(name, 0)
            if name == "eventRecord":
                self.recorded[args[0]] = self.now
            return stand_in(*args, **kwargs)

        return call


clock, errors = Clock(), StickyErrors()
start_emulation(
    CARDS["t4"], wrap=lambda api, name, call: errors.wrap(api, name, clock.wrap(name, call))
)
runtime.install(runtime.current()._replace(cards=None))
_native.on_refusal(lambda request, library: None)  # Only a dry run asks why memory was refused.
