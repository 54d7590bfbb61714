"""Runs async handlers on long-lived tasks, because a new task costs more than a quick handler.

These are asyncio's own tasks, outside any task group: a handler that cancels its task or will not
stop must not take the worker with it.
"""

import asyncio
import types
from collections.abc import Callable, Generator
from contextlib import suppress
from time import perf_counter
from typing import Any

from workerkit.runtime.pool import Pool

# Handlers that never wait would otherwise keep settlement, renewal and heartbeats off the loop.
_TIME_SLICE = 0.002
# A slice also ends once it has a batch worth settling, so that the broker works meanwhile.
_CALLS_IN_A_SLICE = 128
# From the broker's reply to our next request is a few turns of the loop.
_TURNS_BETWEEN_SLICES = 3
_DONE = object()


class TaskPool(Pool):
    def open(self) -> None:
        super().open()
        self._tasks: set[asyncio.Task[None]] = set()
        self._parked: list[asyncio.Future[None]] = []
        self._free = 0  # runners that are neither parked nor waiting inside a handler

    def _recruit(self) -> None:
        if self._ready and not self._free:
            self._wake_one()

    def _wake_one(self) -> None:
        if self._parked:
            _wake(self._parked.pop())
        elif len(self._tasks) < self._size:
            self._tasks.add(self._loop.create_task(self._serve(), name="workerkit handler"))
        else:
            return
        self._free += 1

    def _dismiss(self) -> None:
        while self._parked:
            _wake(self._parked.pop())

    async def _serve(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        try:
            while not self._closed and not task.cancelling():
                await self._work_through_ready(task)
                if not self._ready and not self._closed and not task.cancelling():
                    await self._park()
        finally:
            # A task that was cancelled retires, so that the cancellation reaches no other call.
            self._tasks.discard(task)
            self._free -= 1
            if not self._closed:
                self._recruit()

    async def _work_through_ready(self, task: "asyncio.Task[None]") -> None:
        ready, ended = self._ready, self._ended
        slice_end, calls = perf_counter() + _TIME_SLICE, 0
        while ready and not task.cancelling():
            call = ready.popleft()
            call.task = task
            in_context = self._context.copy().run
            work = self._executor.run(call, self._loop).__await__()
            waiting_for = in_context(next, work, _DONE)
            if waiting_for is not _DONE:
                if ended:
                    self._conclude_ended()
                await self._see_through(work, in_context, waiting_for)
                slice_end, calls = perf_counter() + _TIME_SLICE, 0
            call.task = None
            ended.append(call)
            # Only an outcome that nobody can be watching for waits for the end of the slice.
            if call.result is not None or call.finished or call.span:
                self._conclude_ended()
            calls += 1
            if calls >= _CALLS_IN_A_SLICE or perf_counter() > slice_end:
                self._conclude_ended()
                for _ in range(_TURNS_BETWEEN_SLICES):
                    await asyncio.sleep(0)
                slice_end, calls = perf_counter() + _TIME_SLICE, 0
        self._conclude_ended()

    async def _park(self) -> None:
        parked = self._loop.create_future()
        self._parked.append(parked)
        self._free -= 1
        try:
            await parked
        finally:
            if parked.cancelled() and parked in self._parked:
                self._parked.remove(parked)
                self._free += 1

    @types.coroutine
    def _see_through(
        self, work: Generator[Any, Any, None], in_context: Callable[..., Any], waiting_for: object
    ) -> Generator[Any, Any, None]:
        """The rest of `await work`, in the call's own context, once it has had to wait."""
        # Only now is another runner of any use. Calling two makes their number grow quickly.
        self._free -= 1
        for _ in range(min(2, len(self._ready) - self._free)):
            self._wake_one()
        resume: Callable[[Any], Any]
        with suppress(StopIteration):
            while True:
                try:
                    resume, value = work.send, (yield waiting_for)
                except BaseException as error:
                    resume, value = work.throw, error
                waiting_for = in_context(resume, value)
        self._free += 1


def _wake(parked: "asyncio.Future[None]") -> None:
    if not parked.done():
        parked.set_result(None)
