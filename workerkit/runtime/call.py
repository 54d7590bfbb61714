"""One call of a handler: its messages, and what came of it. Users know it as a `Delivery`."""

import asyncio
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from enum import Enum, auto
from types import MappingProxyType

import anyio
from opentelemetry.trace import Span

from workerkit.durations import Duration, seconds
from workerkit.errors import WorkerkitError
from workerkit.message import Message

current_call: ContextVar["Call | None"] = ContextVar("current_call", default=None)
_NONE_UNDECODABLE: Mapping[int, Exception] = MappingProxyType({})
_watching = threading.Lock()  # two threads may ask for a handle at once


class Interruption(Enum):
    TIMEOUT = auto()
    CANCEL = auto()
    SHUTDOWN = auto()


class Call:
    # One is made for every message. Slots are several times quicker to use than class defaults.
    __slots__ = (
        *("done", "ended", "failure", "finished", "given_up", "interruption", "messages"),
        *("result", "span", "started", "task", "undecodable"),
    )

    def __init__(self, messages: Sequence[Message]) -> None:
        self.messages = messages
        self.result: object = None  # what the handler returned or raised
        self.undecodable = _NONE_UNDECODABLE  # by position; left out of the call
        self.started = self.ended = 0.0
        self.done = False
        self.interruption: Interruption | None = None
        self.given_up = False  # its messages were settled although it would not stop
        self.task: asyncio.Task[None] | None = None  # while it can be interrupted
        self.span: Span | None = None
        # These are set once a user has a handle on it.
        self.finished: Future[None] | None = None  # this kind, as any thread's loop may wait for it
        self.failure: BaseException | None = None

    @property
    def decoded(self) -> Sequence[Message]:
        """The messages that the handler is given."""
        if not self.undecodable:
            return self.messages
        return [m for index, m in enumerate(self.messages) if index not in self.undecodable]

    def interrupt(self, reason: Interruption) -> None:
        """Cancel it once, as `asyncio.timeout` does, so that its clean-up can still await."""
        if self.interruption is None and not self.done:
            self.interruption = reason
            if (task := self.task) is not None:
                task.get_loop().call_soon_threadsafe(self.cancel_task)

    def cancel_task(self) -> None:
        # By now the task may have gone on to another call, which must not be hit.
        if self.task is not None:
            self.task.cancel()

    def watched(self) -> "Call":
        with _watching:
            if self.finished is None:
                finished: Future[None] = Future()
                finished.set_running_or_notify_cancel()  # so that no waiter can cancel it
                self.finished = finished
        return self

    @property
    def is_current(self) -> bool:
        return current_call.get() is self

    def cancel(self) -> None:
        self.interrupt(Interruption.CANCEL)

    async def wait(self, timeout: Duration | None = None) -> bool:
        if self.is_current and not self.done:
            raise WorkerkitError("a delivery cannot wait for itself; check `is_current` first")
        assert self.finished is not None
        with anyio.move_on_after(None if timeout is None else seconds(timeout)):
            if not self.done:
                await asyncio.wrap_future(self.finished)
        if isinstance(self.failure, Exception):
            raise self.failure
        if self.failure is not None:
            # Raised as it is, a SystemExit or CancelledError would end the waiter.
            raise WorkerkitError(f"the handler raised {self.failure!r}") from self.failure
        return self.done
