"""A supervised process from the inside: it takes orders, reports, and outlives no supervisor."""

import faulthandler
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from workerkit.cli.launch import EXIT_GRACE, Checked, Launch, Order, Pulse, Report, signals_named
from workerkit.cli.logs import set_up_logging
from workerkit.cli.process import WorkerProcess

log = logging.getLogger("workerkit")

# The supervisor blocks these while it starts a child, until the child can answer them.
HELD_SIGNALS = signals_named("SIGINT", "SIGTERM", "SIGHUP")


def serve(launch: Launch, pipe: Connection, after_crash: bool) -> None:
    set_up_logging(launch.log_level, launch.log_format)
    # Spawning has fixed this, but the choice is the app's.
    multiprocessing.set_start_method(None, force=True)
    # Two edits within a second can look like one to the bytecode cache.
    sys.dont_write_bytecode |= launch.reload
    liaison = _Liaison(pipe)
    process = WorkerProcess(launch, liaison.report, after_crash=after_crash)
    _set_signals(process)
    threading.Thread(target=liaison.obey, args=[process], name="workerkit", daemon=True).start()
    sys.exit(process.run())


def _set_signals(process: WorkerProcess) -> None:
    # A terminal sends these to every process of the group; they are for the supervisor.
    for number in signals_named("SIGINT", "SIGHUP", "SIGBREAK"):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: process.stop())
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HELD_SIGNALS)


class _Liaison:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._pulse_wanted = True
        self._stuck_timeout = 0.0
        self._turned_at: float | None = None
        self._armed_at = float("-inf")

    def report(self, report: Report) -> None:
        if isinstance(report, Checked):
            self._stuck_timeout = report.settings.stuck_timeout
        elif isinstance(report, Pulse):
            self._loop_turned()
            if not self._pulse_wanted:
                return
            self._pulse_wanted = False
        with suppress(OSError):  # `obey` sees to a supervisor that is gone
            self._pipe.send(report)

    def obey(self, process: WorkerProcess) -> None:
        with suppress(EOFError, OSError):
            while True:
                if not self._pipe.poll(0.25):
                    self._say_where_stuck()
                elif self._pipe.recv() is Order.REPORT:
                    self._pulse_wanted = True
                else:
                    self._turned_at = None
                    process.stop()
        log.warning("the supervisor is gone; stopping")
        process.stop()

    def _loop_turned(self) -> None:
        self._turned_at = now = time.monotonic()
        if now > self._armed_at + EXIT_GRACE / 2:
            self._armed_at = now
            # For when the supervisor is gone and C code holds the GIL: this timer needs neither.
            with suppress(OverflowError):
                faulthandler.dump_traceback_later(
                    2 * (self._stuck_timeout + EXIT_GRACE), exit=True, file=2
                )

    def _say_where_stuck(self) -> None:
        turned_at = self._turned_at
        if turned_at is not None and time.monotonic() > turned_at + self._stuck_timeout / 2:
            self._turned_at = None
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            stack = "".join(traceback.format_stack(frame, limit=5)).rstrip()
            log.warning("the event loop is blocked; blocking code needs a plain `def`:\n%s", stack)
