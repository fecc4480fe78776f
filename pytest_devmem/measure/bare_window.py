"""The least that measuring a span of time takes: the ledger's window and the backends' watches."""

import weakref
from collections.abc import Callable, Iterable
from typing import final

from pytest_devmem import _native
from pytest_devmem.measure.backend import Backend, External
from pytest_devmem.measure.registry import Watcher, registry, unseen_by
from pytest_devmem.model.caveats import Unseen
from pytest_devmem.model.devices import NAMES, parse_device


@final
class BareWindow:
    """It is open until `stop`. A `Window` adds what it takes to explain its figures.

    Without `costs`, its ops may lack their flops and the bytes that they access.
    """

    _reports: list[External | Unseen] | None = None

    def __init__(self, curve: bool = False, stacks: bool = False, *, costs: bool = True) -> None:
        self._watches: list[tuple[Backend, Callable[[], Iterable[External | Unseen]]]] = []
        for backend in registry.active:
            self.watch(backend)
        self._entry: weakref.ref[Watcher] = weakref.ref(self, registry.watchers.discard)
        registry.watchers.add(self._entry)
        self.native = _native.Window(curve, stacks, costs)

    def watch(self, backend: Backend) -> None:
        """The registry also calls this, for a library that is imported inside the window."""
        try:
            watch = backend.watch()
        except Exception as error:
            watch = unseen_by(backend, f"failed: {error!r}").copy
        if watch:
            self._watches.append((backend, watch))

    def stop(self) -> list[External | Unseen]:
        """Ends the span, and gives what the backends have to add to the ledger's figures."""
        if self._reports is None:
            self.native.stop()
            registry.watchers.discard(self._entry)
            self._reports = []
            for backend, watch in self._watches:
                try:
                    self._reports += [*map(_checked, watch())]
                except Exception as error:
                    self._reports += unseen_by(backend, f"failed: {error!r}")
        return self._reports


def _checked(report: External | Unseen) -> External | Unseen:
    report = report._replace(device=parse_device(report.device))
    if isinstance(report, External) and report.device not in NAMES:
        raise ValueError("an External names one device, such as 'GPU:0'")
    return report
