"""Carries messages between the ranks' processes, over sockets that never leave this host.

Sending does not wait for the receiver, since a thread there takes in all that arrives.
"""

import _thread
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Hashable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, final

from pytest_devmem import _native

ADDRESS_BYTES = 24  # The first third names a socket, and the rest is the secret that opens it.
_SECONDS_BETWEEN_LOOKS = 0.2


class RankLost(Exception):
    """A collective cannot finish. The message says why."""


def _endpoint(address: bytes) -> dict[str, Any]:
    return {"address": f"\0pytest-devmem-rank-{address[:8].hex()}", "authkey": address[8:]}


@final
class Mailbox:
    """One process's. A message is stored under its key until that is asked for."""

    def __init__(self) -> None:
        self.address = os.urandom(ADDRESS_BYTES)
        self._messages: dict[Hashable, Any] = {}
        self._ended: set[bytes] = set()
        self._changed, self._sending = threading.Condition(), threading.Lock()
        self._links: dict[bytes, Connection[Any, Any]] = {}
        self._listener = Listener(backlog=128, **_endpoint(self.address))
        os.register_at_fork(after_in_child=self._close_links)
        _thread.start_new_thread(self._accept, ())

    def _close_links(self) -> None:
        """A forked child, such as a data loader's worker, would make this process seem alive."""
        for link in self._links.values():
            link.close()

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):
                _thread.start_new_thread(self._take_in, (self._listener.accept(),))

    def _take_in(self, link: "Connection[Any, Any]") -> None:
        sender = b""
        with contextlib.suppress(EOFError, OSError), link:
            sender = link.recv()
            while True:
                self._store(*link.recv())
        with self._changed:
            self._ended.add(sender)
            self._changed.notify_all()

    def _store(self, key: Hashable, message: object) -> None:
        with self._changed:
            self._messages[key] = message
            self._changed.notify_all()

    def send(self, address: bytes, key: Hashable, message: object) -> None:
        """A process that has ended needs no message, and whoever waits for it is told."""
        if address == self.address:
            return self._store(key, message)
        try:
            with self._sending, _native.Untracked():
                if address not in self._links:
                    self._links[address] = Client(**_endpoint(address))
                    self._links[address].send(self.address)
                self._links[address].send((key, message))
        except (OSError, EOFError):
            if address not in self._links:
                self._ended.add(address)

    def has(self, key: Hashable) -> bool:
        """Whether the message is here."""
        return key in self._messages

    def has_ended(self, address: bytes) -> bool:
        """True once that process is gone, and all that it sent is here."""
        return address in self._ended

    def receive(self, key: Hashable, obstacle: Callable[[float], str]) -> Any:
        """Waits for a message. Given the seconds so far, `obstacle` may say why none will come."""
        start = time.monotonic()
        with self._changed:
            while key not in self._messages:
                if why := obstacle(time.monotonic() - start):
                    raise RankLost(why)
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)
            return self._messages.pop(key)


@functools.cache
def of_this_process() -> Mailbox:
    """It is made when the first rank needs it."""
    return Mailbox()
