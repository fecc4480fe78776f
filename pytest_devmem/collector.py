"""Keeps Python's cycle collector out of a stretch of code."""

import gc
from typing import final


@final
class no_collection:
    """Inside this `with` block, the collector runs only when it is asked to.

    One that started by itself between a window's end and its blame would free the evidence of a
    cycle. In an analysis, a million small tuples would set off one full collection after another.
    """

    def __enter__(self) -> None:
        self._was_on = gc.isenabled()
        gc.disable()

    def __exit__(self, *exception: object) -> None:
        if self._was_on:
            gc.enable()
