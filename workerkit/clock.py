"""The one source of time for the engine and the memory backend, so that tests can replace it."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager

import anyio


class Clock:
    """Real time."""

    now: Callable[[], float] = staticmethod(time.monotonic)
    unix_time: Callable[[], float] = staticmethod(time.time)

    def move_on_after(self, seconds: float | None) -> AbstractContextManager[anyio.CancelScope]:
        """Cancel the block when the time has passed; None never does."""
        return anyio.move_on_after(seconds)

    async def sleep(self, seconds: float) -> None:
        with self.move_on_after(seconds):
            await anyio.sleep_forever()


class Signal:
    """Wakes the tasks that wait for a change. They check what they wait for in a loop."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        if self._event is None:
            self._event = anyio.Event()
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()
