"""Gathers messages into batches that close on size or on time."""

from collections.abc import Callable, Iterable, Sequence

from workerkit.clock import Clock, Signal
from workerkit.message import Message


class Batcher:
    def __init__(
        self,
        size: int,
        wait: float,
        clock: Clock,
        emit: Callable[[Iterable[Sequence[Message]]], None],
    ) -> None:
        self._size = size
        self._wait = wait
        self._clock = clock
        self._emit = emit
        self.open: list[Message] = []
        self.closes_at = 0.0
        self._opened = Signal()

    def add(self, messages: Sequence[Message]) -> None:
        gathered = [*self.open, *messages]
        full = len(gathered) - len(gathered) % self._size
        if full or not self.open:
            self.closes_at = self._clock.now() + self._wait
        self.open = gathered[full:]
        self._emit(gathered[start : start + self._size] for start in range(0, full, self._size))
        self._opened.notify()

    def take(self) -> list[Message]:
        taken, self.open = self.open, []
        return taken

    async def close_on_time_forever(self) -> None:
        while True:
            await self._opened.until(lambda: self.open)
            await self._clock.sleep(max(0.0, self.closes_at - self._clock.now()))
            if self.open and self._clock.now() >= self.closes_at:
                self._emit([self.take()])
