"""Runs one call where its handler runs: decode, enter the wrappers, call, keep the result.

Nothing escapes from here: whatever a handler raises becomes `call.result`.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
)
from typing import Any

from workerkit.clock import Clock
from workerkit.errors import ConfigError
from workerkit.events import Subscription
from workerkit.message import Message
from workerkit.runtime.call import Call, current_call
from workerkit.runtime.handler import Handler, is_async, is_generator, name_of
from workerkit.runtime.telemetry import QueueTelemetry

Around = Callable[[Message], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]


def check_arounds(arounds: Sequence[Around], handler: Handler) -> None:
    for around in arounds:
        if is_generator(around) or is_async(around):
            raise ConfigError(
                f"the `around` {name_of(around)} gives no context manager: put @contextmanager or "
                "@asynccontextmanager below @app.around, on a function that yields once"
            )
        if not handler.is_async and inspect.isasyncgenfunction(inspect.unwrap(around)):
            raise ConfigError(
                f"the async `around` {name_of(around)} cannot be entered in the thread of the "
                f"plain handler {handler.name}: make it a plain context manager"
            )


class Executor:
    def __init__(
        self,
        handler: Handler,
        arounds: Sequence[Around],
        telemetry: QueueTelemetry,
        subscription: Subscription,
        clock: Clock,
    ) -> None:
        self.running: set[Call] = set()
        self._now = clock.now
        self._handler = handler
        self._arounds = arounds
        self._telemetry = telemetry
        self._subscription = subscription

    async def run(self, call: Call, loop: asyncio.AbstractEventLoop) -> None:
        """For a plain handler this never waits, so its thread can run it in one step."""
        current_call.set(call)
        handler, now = self._handler, self._now
        call.started = now()
        self.running.add(call)
        try:
            arguments = self._arguments(call)
            if arguments is None:
                return
            if not self._arounds and not self._telemetry.tracing:
                result = handler.function(*arguments)
                if handler.is_async:
                    result = await result  # here, to keep the handler's stack short
                call.result = result if result is None else await self._finish(call, result, loop)
                return
            async with AsyncExitStack() as stack:
                try:
                    await self._enter_wrappers(call, stack)
                    call.result = await self._finish(call, handler.function(*arguments), loop)
                except BaseException as error:
                    call.result = error  # a failure still, if a wrapper swallows it
                    raise
        except BaseException as error:
            call.result = error
        finally:
            call.ended = now()
            self.running.discard(call)

    async def _enter_wrappers(self, call: Call, stack: AsyncExitStack) -> None:
        stack.enter_context(self._telemetry.process(call))
        for around in self._arounds:
            manager: Any = around(call.decoded[0])
            if self._handler.is_async and isinstance(manager, AbstractAsyncContextManager):
                await stack.enter_async_context(manager)
            else:
                stack.enter_context(manager)

    async def _finish(self, call: Call, result: object, loop: asyncio.AbstractEventLoop) -> object:
        """What an awaitable result comes to."""
        if self._handler.is_async:
            return await _awaited(result)
        return _awaited_on(loop, call, result)

    def _arguments(self, call: Call) -> tuple[Any, ...] | None:
        """None if no message decodes, so that there is nothing to call the handler with."""
        handler, payloads = self._handler, []
        undecodable: dict[int, Exception] = {}
        for message in call.messages:
            try:
                payloads.append(handler.decode(message.body))
            except Exception as error:
                undecodable[len(payloads) + len(undecodable)] = error
                call.undecodable = undecodable
        if not payloads:
            return None
        if handler.batch:
            return handler.arrange((payloads, list(call.decoded), self._subscription))
        return handler.arrange((payloads[0], call.messages[0], self._subscription))


async def _awaited(result: object) -> object:
    while inspect.isawaitable(result):
        result = await result
    return result


def _awaited_on(loop: asyncio.AbstractEventLoop, call: Call, result: object) -> object:
    """Finish on the event loop what a plain handler only started. Its thread keeps the slot."""
    if not inspect.isawaitable(result):
        return result
    outcome, raised = asyncio.run_coroutine_threadsafe(_interruptibly(call, result), loop).result()
    if raised is not None:
        raise raised
    return outcome


async def _interruptibly(call: Call, work: Awaitable[Any]) -> tuple[object, BaseException | None]:
    call.task = task = asyncio.current_task()
    if call.interruption is not None and task is not None:
        task.cancel()
    try:
        return await _awaited(work), None
    except BaseException as error:  # a SystemExit that left the task would stop the loop
        return None, error
    finally:
        call.task = None
