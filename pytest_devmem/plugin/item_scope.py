"""The scope of a pytest item, and where the item's code is."""

import inspect
from collections.abc import Mapping
from types import CodeType
from typing import Any, final

import pytest

from pytest_devmem.measure import sites
from pytest_devmem.measure.scope import Scope
from pytest_devmem.model.locations import Location
from pytest_devmem.plugin.options import Options


@final
class ItemCode:
    def __init__(self, item: pytest.Item) -> None:
        self._item = item

    @property
    def first_line(self) -> Location:
        return Location(str(self._item.path), (self._item.location[1] or 0) + 1)

    def place(self) -> Location:
        path, line, _ = self._item.reportinfo()
        name = getattr(self._item, "originalname", self._item.name)
        first = sites.line_at(str(path), (line or 0) + 1, name)
        # The first line is a decorator's, if there is one. The `def` tells tests apart.
        later = (sites.line_at(first.file, first.line + n, name) for n in range(100))
        return next((place for place in later if f"def {name}(" in place.text), first)

    def functions(self) -> tuple[CodeType, ...]:
        function: Any = getattr(self._item, "function", None)
        found = (getattr(each, "__code__", None) for each in (function, inspect.unwrap(function)))
        return tuple(filter(None, found))


def scope_of(item: pytest.Item, options: Options, left_by: Mapping[int | None, str]) -> Scope:
    """`left_by` gives the earlier test of each thread that is running as this one starts."""
    made = Scope(trusted=options.trust_estimates, test=ItemCode(item))
    made.threads_left_by = left_by
    return made
