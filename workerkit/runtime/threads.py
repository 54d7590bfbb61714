"""Runs plain handlers on long-lived threads that serve themselves from the line of calls."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from workerkit.runtime.call import current_call
from workerkit.runtime.pool import Pool

_LOOP_PATIENCE = 1.0  # the loop may itself be waiting for this thread


def call_on_loop(
    loop: asyncio.AbstractEventLoop | None, action: Callable[[], None], *, at_once: bool = True
) -> None:
    """Have a running worker's loop do this, from any thread; `at_once` if in a task of that loop.

    A plain handler waits for it, so that its thread starts no further call after a pause or stop.
    """
    if loop is None:
        return
    on_loop = asyncio._get_running_loop() is loop
    if at_once and on_loop and asyncio.current_task() is not None:
        action()
        return
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(action)
        if not on_loop and current_call.get() is not None:
            done = threading.Event()
            loop.call_soon_threadsafe(done.set)
            done.wait(_LOOP_PATIENCE)


class ThreadPool(Pool):
    def open(self) -> None:
        super().open()
        self._lock = threading.Lock()  # guards the next three
        self._threads = 0
        self._parked: list[threading.Lock] = []
        self._waking = False  # a thread has been called, and has not yet looked at the line
        self._in_lockstep: deque[threading.Lock] = deque()  # gates, until their calls are concluded
        self._collecting = False

    def _recruit(self) -> None:
        """Call one thread, which calls the next. Quick handlers finish before many have woken."""
        with self._lock:
            if self._waking or not self._ready:
                return
            if self._parked:
                self._waking = True
                self._parked.pop().release()
            elif self._threads < self._size:
                # A daemon, so that a handler that never returns cannot keep the process alive.
                threading.Thread(target=self._serve, name="workerkit handler", daemon=True).start()
                self._waking = True
                self._threads += 1

    def _dismiss(self) -> None:
        with self._lock:
            while self._parked:
                self._parked.pop().release()

    def _serve(self) -> None:
        gate = threading.Lock()
        gate.acquire()
        while not self._closed:
            with self._lock:
                self._waking = False
            self._work_through_ready(gate)
            while not self._park(gate):
                self._work_through_ready(gate)

    def _park(self, gate: threading.Lock) -> bool:
        """Sleep until called; False if there is work already."""
        with self._lock:
            if self._closed:
                return True
            if self._ready:
                return False
            self._parked.append(gate)
        return gate.acquire()

    def _work_through_ready(self, gate: threading.Lock) -> None:
        ready = self._ready
        while True:
            try:
                call = ready.popleft()
            except IndexError:
                return
            if ready and not self._waking and (self._parked or self._threads < self._size):
                with suppress(RuntimeError):  # the system has no more threads: make do
                    self._recruit()
            # `next` runs the coroutine to its end, and with a default swallows the StopIteration.
            self._context.copy().run(next, self._executor.run(call, self._loop).__await__(), None)

            wait = self.lockstep and call.result is not None
            self._ended.append(call)
            if wait:
                self._in_lockstep.append(gate)
            if not self._collecting:
                self._collecting = True
                try:
                    self._loop.call_soon_threadsafe(self._collect)
                except RuntimeError:  # the worker gave up on this call, and its loop is gone
                    return
            if wait:
                gate.acquire()

    def _collect(self) -> None:
        # Cleared first: a thread that still saw it set has already added its call.
        self._collecting = False
        waiting = len(self._in_lockstep)  # counted first, so that each one's call is concluded
        self._conclude_ended()
        for _ in range(waiting):
            self._in_lockstep.popleft().release()
