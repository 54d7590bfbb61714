"""Lets a step that changes the broker finish before Ctrl-C takes effect, so that counts hold."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Interruption:
    """Turns SIGTERM and Ctrl-C into KeyboardInterrupt. A second one is never put off."""

    def __init__(self) -> None:
        self._deferring = False
        self.asked = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        if self.asked:
            raise KeyboardInterrupt

    def _handle(self, *_: object) -> None:
        again, self.asked = self.asked, True
        if again or not self._deferring:
            raise KeyboardInterrupt
