"""What an attempt at a test needs of the whole run, and of its test's code."""

import inspect
import os
import threading
import weakref
from types import CodeType
from typing import TYPE_CHECKING, Any, NoReturn, final

import pytest

from pytest_devmem.api.check import Policy
from pytest_devmem.measure import sites, steady
from pytest_devmem.measure.registry import registry
from pytest_devmem.model.devices import AbsentDevice
from pytest_devmem.model.locations import Location
from pytest_devmem.plugin.internals import skip_at_test, uncaptured
from pytest_devmem.plugin.markers import SetupError
from pytest_devmem.plugin.options import KEY

if TYPE_CHECKING:
    from pytest_devmem.plugin.baselines import Baselines


@final
class Suite:
    """What all attempts of one pytest run share."""

    def __init__(self, config: pytest.Config, baselines: "Baselines | None") -> None:
        self._config, self.baselines = config, baselines
        self.options = options = config.stash[KEY]
        self.policy = Policy(options.device, options.advise, True, self._absent, self._progress)
        self.garbage, self.function_caches = steady.Garbage(), steady.FunctionCaches()
        # Whether each test is measured in the way that makes its baseline entry repeatable.
        self.steadies = bool(baselines and baselines.steadies)
        # A thread keeps its target's arrays alive, so it must not be kept alive from here.
        self._left_by = weakref.WeakKeyDictionary[threading.Thread, str]()

    def _absent(self, error: AbsentDevice) -> NoReturn:
        __tracebackhide__ = True
        if self.options.require_gpu:
            raise SetupError(f"--devmem-require-gpu: {error}")
        raise skip_at_test(str(error))

    def _progress(self, line: str) -> None:
        with uncaptured(self._config):
            os.write(2, os.fsencode(f"\ndevmem: {line}"))

    def default_device(self) -> str | None:
        """The suite's device. A test with no budget runs on, even if that is absent."""
        device = self.options.device
        try:
            return device if device and registry.expand(device) else None
        except AbsentDevice:
            return None

    def note_threads(self, nodeid: str) -> dict[int | None, str]:
        """Puts the threads that are new since the last call down to this test, or with "" to none.

        Gives the test of every running thread, by its native id.
        """
        if threading.active_count() == 1:
            return {}
        others = (each for each in threading.enumerate() if each is not threading.current_thread())
        return {each.native_id: self._left_by.setdefault(each, nodeid) for each in others}


@final
class ItemCode:
    """Where an item's code is. It is the `TestCode` of the item's scope."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item

    @property
    def first_line(self) -> Location:
        """The line at which pytest reports the test."""
        return Location(str(self._item.path), (self._item.location[1] or 0) + 1)

    def place(self) -> Location:
        """The test's `def`, with its source."""
        path, line, _ = self._item.reportinfo()
        name = getattr(self._item, "originalname", self._item.name)
        first = sites.line_at(str(path), (line or 0) + 1, name)
        # The first line is a decorator's, if there is one. The `def` tells tests apart.
        later = (sites.line_at(first.file, first.line + n, name) for n in range(100))
        return next((place for place in later if f"def {name}(" in place.text), first)

    def functions(self) -> tuple[CodeType, ...]:
        """The code of the test function, with and without its decorators."""
        function: Any = getattr(self._item, "function", None)
        found = (getattr(each, "__code__", None) for each in (function, inspect.unwrap(function)))
        return tuple(filter(None, found))
