"""All of one process's subscriptions, from start-up to the end of the drain."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any

import anyio

from workerkit.backends import Backend
from workerkit.errors import WorkerkitError
from workerkit.runtime.call import current_call
from workerkit.runtime.isolation import Isolation
from workerkit.runtime.plan import Plan
from workerkit.runtime.subscription import QueueWorker
from workerkit.runtime.threads import call_on_loop
from workerkit.text import printable

log = logging.getLogger("workerkit")


class Worker:
    """Runs once. `setting` connects, enters the app's lifespan, and yields the backend."""

    def __init__(
        self,
        plan: Plan,
        system: str,
        setting: Callable[["Worker"], AbstractAsyncContextManager[Backend]],
    ) -> None:
        self.plan = plan
        self._setting = setting
        isolation = Isolation()
        self.subscriptions = {
            queue.name: QueueWorker(queue, system, isolation, self._fail, self._warn)
            for queue in plan.queues
        }
        self.stopping = False
        self._cancelled = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._start_up: asyncio.Timeout | None = None
        self._failure: WorkerkitError | None = None
        self._warned: set[str] = set()

    @property
    def running(self) -> bool:
        return self._loop is not None

    @property
    def ready(self) -> bool:
        """Whether every subscription is attached."""
        return not self.stopping and all(each.link.up for each in self.subscriptions.values())

    @property
    def settled(self) -> int:
        return sum(each.settled for each in self.subscriptions.values())

    @property
    def idle_for(self) -> float:
        """Seconds since a message was last held. One that cannot see its queues is not idle."""
        subscriptions = self.subscriptions.values()
        if not self.ready or any(each.unsettled for each in subscriptions):
            return 0.0
        last_busy = max(each.ledger.last_busy for each in subscriptions)
        return self.plan.queues[0].clock.now() - last_busy

    async def run(self) -> None:
        """Work until `stop`. Cancelling this drains too; cancelling it again cuts that short."""
        self._loop = asyncio.get_running_loop()
        try:
            await self._drain_if_cancelled(self._work())
        finally:
            self._loop = None

    def stop(self) -> None:
        """Begin the drain. Safe from any thread or signal handler, and more than once."""
        self.stopping = True
        # A signal handler may have broken into the engine's own code, or into a sleeping loop.
        call_on_loop(self._loop, self._stop, at_once=current_call.get() is not None)

    async def _drain_if_cancelled(self, work: Coroutine[Any, Any, None]) -> None:
        """Await the work in a task of its own, which the caller's cancellation does not reach."""
        task = asyncio.create_task(work, name="workerkit worker")
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            self._stop()
            if self._cancelled:
                for subscription in self.subscriptions.values():
                    subscription.hurry()
            self._cancelled = True
            with anyio.CancelScope(shield=True):
                await task
            raise

    def _stop(self) -> None:
        self.stopping = True
        if self._start_up is not None and not self._start_up.expired():
            self._start_up.reschedule(0)
        for subscription in self.subscriptions.values():
            subscription.stop()

    async def _work(self) -> None:
        self._warn(self.plan.warnings)
        async with AsyncExitStack() as stack:
            backend = await self._enter_setting(stack)
            if backend is not None:
                # A task group in the lifespan cancels this task when one of its own fails.
                await self._drain_if_cancelled(self._subscribe(backend))
        if self._failure is not None:
            raise self._failure

    async def _subscribe(self, backend: Backend) -> None:
        async with anyio.create_task_group() as tasks:
            for subscription in self.subscriptions.values():
                tasks.start_soon(subscription.run, backend)

    async def _enter_setting(self, stack: AsyncExitStack) -> Backend | None:
        """None if stopped meanwhile: a lifespan may be waiting for something that is down."""
        if self.stopping:
            return None
        try:
            # Not a cancel scope, which the lifespan's own task groups could not outlive.
            async with asyncio.timeout(None) as self._start_up:
                return await stack.enter_async_context(self._setting(self))
        except TimeoutError:
            if self.stopping:
                return None
            raise
        finally:
            self._start_up = None

    def _fail(self, error: WorkerkitError) -> None:
        self._failure = self._failure or error
        self._stop()

    def _warn(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            if warning not in self._warned:  # every queue on a broker gives the same ones
                self._warned.add(warning)
                log.warning("%s", printable(warning))
