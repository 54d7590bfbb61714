"""Calls a subscription's lifecycle hooks, in order, and keeps their failures to themselves."""

import inspect
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import anyio
import anyio.lowlevel
import anyio.to_thread

from workerkit.clock import Signal
from workerkit.errors import ConfigError
from workerkit.events import Event
from workerkit.runtime.handler import is_async, is_generator, name_of, signature_of
from workerkit.runtime.reports import log_error


class Hook(NamedTuple):
    event: str  # "on_create" and so on
    queue: str | None  # None for all
    function: Callable[[Any], Any]


def check_hook(hook: Hook) -> None:
    """Some hooks first run in an emergency, which is a bad time to learn that they cannot."""
    function, name = hook.function, f"the {hook.event} hook {name_of(hook.function)}"
    if is_generator(function):
        raise ConfigError(f"{name} is a generator, whose body would never run: remove `yield`")
    try:
        signature_of(function, follow_wrapped=False).bind("event")
    except TypeError:
        raise ConfigError(f"{name} must take one argument, the event") from None
    except ValueError:
        pass  # a built-in, with no signature to check


class Hooks:
    def __init__(self, hooks: Sequence[Hook], progressed: Signal) -> None:
        self._hooks = hooks
        self._posted: deque[tuple[str, Event]] = deque()
        self._has_posted = Signal()
        self._progressed = progressed
        self._apart = 0  # runs of hooks that do not go through `post`

    @property
    def backlog(self) -> int:
        return len(self._posted)

    @property
    def pending(self) -> bool:
        return bool(self._posted or self._apart)

    def wants(self, name: str) -> bool:
        return any(hook.event == name for hook in self._hooks)

    def post(self, name: str, event: Event) -> None:
        """Have the hooks called after those already posted, without waiting for them."""
        if self.wants(name):
            self._posted.append((name, event))
            self._has_posted.notify()

    def begin_apart(self) -> None:
        """Count as `pending` some hooks that the caller will `call` itself, until `end_apart`."""
        self._apart += 1

    def end_apart(self) -> None:
        self._apart -= 1
        self._progressed.notify()

    async def idle(self) -> None:
        await self._progressed.until(lambda: not self.pending)

    async def serve_forever(self) -> None:
        while True:
            await self._has_posted.until(lambda: self._posted)
            await self.call(*self._posted[0])
            self._posted.popleft()
            self._progressed.notify()

    async def call(self, name: str, event: Event) -> object:
        """Call the hooks now. Returns the last answer that was not None."""
        answer = None
        for hook in self._hooks:
            if hook.event != name:
                continue
            try:
                result = await _call(hook.function, event)
            except GeneratorExit:
                raise
            except BaseException as error:
                # Tells the worker's cancellation from one that the hook let out by mistake.
                await anyio.lowlevel.checkpoint_if_cancelled()
                queue = event.subscription.queue
                log_error(f"{queue}: the {name} hook {name_of(hook.function)} failed", error)
            else:
                answer = answer if result is None else result
        return answer


async def _call(function: Callable[[Any], Any], event: Event) -> object:
    if is_async(function):
        result = function(event)
    else:
        result = await anyio.to_thread.run_sync(function, event, abandon_on_cancel=True)
    return await result if inspect.isawaitable(result) else result
