"""What the task pool and the thread pool share: the line of calls, and a limit on starting them."""

import asyncio
import contextvars
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from workerkit.clock import Signal
from workerkit.runtime.call import Call, Interruption
from workerkit.runtime.executor import Executor


class Pool(ABC):
    """Runs calls in order, `size` at a time, on runners that live as long as it does.

    Runners take from `_ready` and add to `_ended`. The public methods belong to the event loop.
    """

    def __init__(
        self, size: int, executor: Executor, conclude: Callable[[list[Call]], None]
    ) -> None:
        self._size = size
        self._executor = executor
        self._conclude = conclude
        self._ready: deque[Call] = deque()  # any runner may take these at any moment
        self._held_back: deque[Call] = deque()
        self._ended: deque[Call] = deque()  # until the loop concludes them, many at a time
        self._limit: int | None = None
        self._closed = False
        self.outstanding = 0  # ready, running, or waiting to be concluded
        self.emptied = Signal()
        # With this, a thread starts nothing more until an unusual result has been concluded.
        # Else threads could fail a whole buffer before a breaker opened. Tasks always do so.
        self.lockstep = False

    def open(self) -> None:
        self._loop = asyncio.get_running_loop()
        # Each call gets a copy, so that what one handler sets is not seen by the next.
        self._context = contextvars.copy_context()

    def submit(self, calls: Iterable[Call]) -> None:
        if self._limit is None:
            self.force(calls)
        else:
            self._held_back.extend(calls)
            self._top_up()

    def force(self, calls: Iterable[Call]) -> None:
        """Start these whatever the limit."""
        calls = list(calls)
        self.outstanding += len(calls)
        self._ready.extend(calls)
        self._recruit()

    def limit(self, outstanding: int | None) -> None:
        """Start a call only while fewer than this many are outstanding."""
        if outstanding != self._limit:
            self._limit = outstanding
            self.submit(self.withdraw())

    def withdraw(self) -> list[Call]:
        """Take back every call that has not started."""
        calls = []
        with suppress(IndexError):  # a thread may take the last one between a check and the pop
            while True:
                calls.append(self._ready.popleft())
        self.outstanding -= len(calls)
        calls += self._held_back
        self._held_back.clear()
        self.emptied.notify()
        return calls

    def running(self) -> list[Call]:
        return sorted(self._executor.running.copy(), key=lambda call: call.started)

    async def idle(self) -> None:
        await self.emptied.until(lambda: not self.outstanding)

    def close(self) -> None:
        """Start nothing more, give up on what still runs, and let the runners end."""
        self._closed = True
        self.withdraw()
        for call in self.running():
            self.give_up_on(call)
        self._dismiss()

    def give_up_on(self, call: Call) -> None:
        """Stop counting a call that will not stop. It is never concluded."""
        call.given_up = True
        call.interruption = call.interruption or Interruption.SHUTDOWN
        call.cancel_task()  # its messages go to others now, so even its clean-up has to end
        self._executor.running.discard(call)
        self.outstanding -= 1
        self.emptied.notify()

    def _conclude_ended(self) -> None:
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        counted = [call for call in ended if not call.given_up]
        self.outstanding -= len(counted)
        self._conclude(counted)
        for call in ended:
            call.done = True  # only now, since another thread then reads its failure
            if call.finished is not None:
                call.finished.set_result(None)
        if self._held_back:
            self._top_up()
        if not self.outstanding:
            self.emptied.notify()

    def _top_up(self) -> None:
        while self._held_back and self.outstanding < (self._limit or 0):
            self.force([self._held_back.popleft()])

    @abstractmethod
    def _recruit(self) -> None:
        """See to it that a runner will look at `_ready`."""

    @abstractmethod
    def _dismiss(self) -> None:
        """Wake the runners that have nothing to do."""
