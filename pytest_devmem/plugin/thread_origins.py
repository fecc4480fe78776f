"""Remembers which test left each running thread behind."""

import threading
import weakref
from typing import final

import pytest


@final
class ThreadOrigins:
    def __init__(self) -> None:
        # A thread keeps its target's arrays alive, so it must not be kept alive from here.
        self._left_by = weakref.WeakKeyDictionary[threading.Thread, str]()

    def note(self, nodeid: str) -> dict[int | None, str]:
        """Puts the threads that are new since the last call down to this test, or with "" to none.

        Gives the test of every running thread, by its native id.
        """
        if threading.active_count() == 1:
            return {}
        others = (each for each in threading.enumerate() if each is not threading.current_thread())
        return {each.native_id: self._left_by.setdefault(each, nodeid) for each in others}


_KEY = pytest.StashKey[ThreadOrigins]()


def of(config: pytest.Config) -> ThreadOrigins:
    if _KEY not in config.stash:
        config.stash[_KEY] = ThreadOrigins()
    return config.stash[_KEY]
