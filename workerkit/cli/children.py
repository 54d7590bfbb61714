"""A supervised process from the outside."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker

from workerkit.cli.child import HELD_SIGNALS, serve
from workerkit.cli.launch import Launch, Order, Pulse, Report

_SPAWN = multiprocessing.get_context("spawn")


class Child:
    def __init__(self, launch: Launch, *, after_crash: bool) -> None:
        self.pipe, theirs = _SPAWN.Pipe()
        self._process = _SPAWN.Process(target=serve, args=(launch, theirs, after_crash))
        with theirs, _signals_held():
            self._process.start()
        self.pid = self._process.pid
        self.started_at = time.monotonic()
        self.pulse: Pulse | None = None  # the latest
        self.silent_for = 0.0  # since then
        self.failure: str | None = None
        self.kill_at = float("inf")

    @property
    def ready(self) -> bool:
        return self.pulse is not None and self.pulse.ready

    @property
    def status(self) -> int | None:
        """None while it runs; a signal's number is negative."""
        return self._process.exitcode

    def reports(self) -> Iterator[Report]:
        try:
            while not self.pipe.closed and self.pipe.poll():
                report = self.pipe.recv()
                if isinstance(report, Pulse):
                    self.pulse, self.silent_for = report, 0.0
                    self.tell(Order.REPORT)
                yield report
        except (EOFError, OSError):
            self.pipe.close()

    def tell(self, order: Order) -> None:
        with suppress(OSError):  # dead, which `status` will say
            self.pipe.send(order)

    def kill(self) -> None:
        self.kill_at = float("inf")
        self._process.kill()

    def close(self) -> None:
        self._process.join()
        self._process.close()
        self.pipe.close()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def reap_orphans(children: Collection[Child]) -> None:
    """PID 1 inherits every process whose parent has died, and each would stay as a zombie."""
    if sys.platform == "linux" and os.getpid() == 1:
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if any(child.pid == ended.si_pid for child in children):
                    break
                os.waitpid(ended.si_pid, 0)


@contextmanager
def _signals_held() -> Iterator[None]:
    """A child inherits the mask, so Ctrl-C cannot hit it before it has set its handlers."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
    try:
        resource_tracker.ensure_running()  # `start` would do this, and clear the mask in doing so
        signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
