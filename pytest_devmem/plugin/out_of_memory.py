"""Keeps what is needed to explain a test that runs out of memory."""

from collections.abc import Iterator

from pytest_devmem.judge.messages import composition_lines
from pytest_devmem.judge.out_of_memory import live_lines, refusal_lines
from pytest_devmem.measure import groups
from pytest_devmem.measure.registry import registry
from pytest_devmem.measure.window import Window, gpus_used
from pytest_devmem.model.devices import CPU, NAMES
from pytest_devmem.model.measurement import Measurement
from pytest_devmem.model.refusals import Refusal
from pytest_devmem.model.sizes import format_size

Histories = dict[str, list[tuple[int, int]] | None]


def histories(window: Window) -> Histories:
    """The window must still be open."""
    return {device: window.native.history(NAMES.index(device)) for device in gpus_used()}


def note(error: BaseException, refusal: Refusal | None, call: Measurement, past: Histories) -> str:
    """`refusal` is the test's last. The test may have caught it, and failed of something else."""
    library = type(error).__module__.partition(".")[0]
    if refusal and refusal.library == library:
        lines = [*refusal_lines(refusal)]
    else:
        # The traceback keeps the variables of each frame alive, though not their temporaries.
        devices = (CPU,) if library in ("builtins", "numpy") else call.judged
        when = "when the test ended"
        lines = [line for d in devices for line in live_lines(d, groups.live_sites(d), when)]
    return "\n".join([*lines, *_peak_lines(call, past)])


def _peak_lines(call: Measurement, past: Histories) -> Iterator[str]:
    from pytest_devmem.profiler.floor import floor, intervals_of

    for device in (name for name in call.judged if call.on(name).peak):
        if history := past.get(device):
            figures = str(floor(intervals_of(history), registry.reserved(device)))
        else:
            figures = f"live peak {format_size(call.on(device).peak)}"
        yield f"over the whole test: {device} {figures}"
        yield from composition_lines(call.on(device))
