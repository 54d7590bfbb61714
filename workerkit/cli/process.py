"""One process that runs the app: a supervisor's child, or the whole of `run --in-process`."""

import asyncio
import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from workerkit.app import App
from workerkit.cli.launch import (
    EXIT_GRACE,
    TICK,
    Checked,
    Failed,
    Finished,
    Launch,
    Leaving,
    Pulse,
    Report,
)
from workerkit.cli.output import FAILED, REFUSED, counted, explain, without_passwords
from workerkit.cli.target import uses_default_url
from workerkit.errors import BrokerError, ConfigError, ErrorKind, HandlerStuck, WorkerkitError
from workerkit.events import Event
from workerkit.runtime.loops import new_event_loop
from workerkit.runtime.plan import Plan
from workerkit.runtime.worker import Worker

log = logging.getLogger("workerkit")

_MEMORY_INTERVAL = 0.5


class WorkerProcess:
    """`report` is called from the main thread. `after_crash`: its forerunner died unannounced."""

    def __init__(
        self, launch: Launch, report: Callable[[Report], None], *, after_crash: bool = False
    ) -> None:
        self._launch = launch
        self._report = report
        self._worker: Worker | None = None
        self._stop_asked = False
        self._attached = False
        self._weighed_at = 0.0
        self._watch_lease_ends = after_crash and launch.exit_when_idle is not None
        self._busy_until = float("inf") if self._watch_lease_ends else 0.0

    def run(self) -> int:
        """Returns the exit status."""
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            # For libraries that ask for the loop while the app is being imported.
            asyncio.set_event_loop(runner.get_loop())
            try:
                app = self._load()
                runner.run(self._serve(app))
            except (Exception, SystemExit) as error:
                problem = without_passwords(explain(error))  # the supervisor knows none
                if not isinstance(error, WorkerkitError):
                    problem = f"the app failed:\n{problem}"
                at_start = not (self._has_started or isinstance(error, HandlerStuck))
                status = REFUSED if at_start and _needs_a_change(error) else FAILED
                self._report(Failed(problem, at_start, status))
                self._limit_exit(0)
                return status
            if not self._stop_asked:
                self._report(Finished())
            self._limit_exit(0)
        return 0

    def stop(self) -> None:
        """Begin the drain. Safe from any thread or signal handler, and more than once."""
        if self._worker is None:
            exit_now(0)  # still importing, so it holds nothing
        if not self._stop_asked:
            self._stop_asked = True
            self._worker.stop()
            self._limit_exit(self._worker.plan.settings.worker.shutdown_timeout)

    @property
    def _has_started(self) -> bool:
        worker = self._worker
        return worker is not None and all(s.link.created for s in worker.subscriptions.values())

    def _load(self) -> App[Any]:
        app = self._launch.target.load_runnable()
        log.disabled = False  # by `logging.config`, which silences the loggers that exist
        app.on_create(self._on_attached)
        self._worker = app.worker(self._launch.queues)
        plan = self._worker.plan
        self._report(Checked(plan.settings.worker, _summary(app, plan), _sources(app)))
        return app

    async def _serve(self, app: App[Any]) -> None:
        assert self._worker is not None
        self._app = app
        self._watchers = [asyncio.create_task(self._watch(self._worker))]
        try:
            await self._worker.run()
        finally:
            for watcher in self._watchers:
                watcher.cancel()

    async def _on_attached(self, _: Event) -> None:
        if self._attached:
            return
        self._attached = True
        # Said now, because the very first message may block the loop.
        self._report(Pulse(ready=False, idle_for=0.0))
        gc.freeze()  # modules and models live for good, and the collector need not visit them
        if self._watch_lease_ends:
            self._watchers.append(asyncio.create_task(self._await_lease_ends()))

    async def _watch(self, worker: Worker) -> None:
        while True:
            await asyncio.sleep(TICK)
            if self._attached:
                idle_for = max(0.0, min(worker.idle_for, time.monotonic() - self._busy_until))
                self._report(Pulse(worker.ready, idle_for))
            if not worker.stopping and (reason := self._worn_out(worker)):
                self._report(Leaving(reason))
                self.stop()

    def _worn_out(self, worker: Worker) -> str | None:
        limits, settled = worker.plan.settings.worker, worker.settled
        if limits.max_messages and settled >= limits.max_messages:
            return f"has settled {counted(settled, 'message')} (worker.max_messages)"
        # Not before it has done some work, or too low a limit would let none be done.
        if limits.max_memory and settled and time.monotonic() > self._weighed_at + _MEMORY_INTERVAL:
            self._weighed_at = time.monotonic()
            if (resident := psutil.Process().memory_info().rss) > limits.max_memory:
                return f"uses {resident / 2**20:,.0f} MiB (worker.max_memory)"
        return None

    async def _await_lease_ends(self) -> None:
        """The queues are not idle while a dead process's messages have yet to come back."""
        assert self._worker is not None
        for queue in self._worker.plan.queues:
            with suppress(TimeoutError):
                async with asyncio.timeout(queue.settings.visibility + 1):
                    while await self._may_be_held(queue.name):
                        await asyncio.sleep(0.25)
        self._busy_until = time.monotonic()

    async def _may_be_held(self, queue: str) -> bool:
        try:
            stats = await self._app.queue(queue).stats()
        except BrokerError:
            return True
        return bool(stats.held or stats.ready)

    def _limit_exit(self, drain_time: float) -> None:
        """The app's own threads and tasks, or a blocked loop, could keep the process for ever."""
        timer = threading.Timer(min(drain_time + EXIT_GRACE, threading.TIMEOUT_MAX), _give_up)
        timer.daemon = True
        timer.start()


def _needs_a_change(error: BaseException) -> bool:
    """Whether starting again is useless. A lifespan whose database is down may well do better."""
    if isinstance(error, BrokerError):
        return error.kind is not ErrorKind.CONNECTION
    return isinstance(error, ConfigError)


def _give_up() -> None:
    log.error("this process did not end in time, and exits now")
    exit_now(FAILED)


def exit_now(status: int) -> NoReturn:
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(status)


def _summary(app: App[Any], plan: Plan) -> list[str]:
    lines = [f"broker {plan.settings.broker}"]
    if uses_default_url(app):
        lines[0] += " (the default: no url is set)"
    for queue in plan.queues:
        batches = f", batches of {queue.batch_size}" if queue.handler.batch else ""
        lines.append(
            f"queue {queue.name}: handler {queue.handler.name}{batches}, "
            f"concurrency {queue.settings.concurrency}, policy {queue.policy.name}"
        )
    return lines


def _sources(app: App[Any]) -> list[str]:
    file = app.deployment.loaded.file
    # The app's folder was put first on the path, unless the app has changed that since.
    return [str(path) for path in {Path.cwd(), Path(sys.path[0]).absolute(), file} if path]
