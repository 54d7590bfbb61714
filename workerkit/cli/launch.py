"""What `run` was asked to do, and what a supervisor and its children say to each other."""

import logging
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from workerkit.cli.output import note
from workerkit.cli.target import Target
from workerkit.config.models import WorkerSettings

TICK = 0.1  # between looks at a worker
EXIT_GRACE = 10.0  # after `shutdown_timeout`, to hand messages back and leave the lifespan
_ECHO = 0.05


@dataclass(frozen=True)
class Launch:
    target: Target
    queues: Sequence[str]
    exit_when_idle: float | None
    reload: bool
    log_level: str
    log_format: str


class Order(Enum):
    """From the supervisor."""

    REPORT = auto()  # one `Pulse` each, so that the pipe never fills
    STOP = auto()


class Checked(NamedTuple):
    """The app is imported and its settings are good."""

    settings: WorkerSettings
    summary: list[str]
    sources: list[str]  # the settings file and the folders that `--reload` watches


class Pulse(NamedTuple):
    """The event loop is turning. The first comes just before the first message."""

    ready: bool
    idle_for: float


class Leaving(NamedTuple):
    """It is draining of its own accord, and wants a successor."""

    reason: str


class Finished(NamedTuple):
    """The app called `app.stop()`."""


class Failed(NamedTuple):
    explanation: str
    at_start: bool  # before every subscription had attached
    status: int


Report = Checked | Pulse | Leaving | Finished | Failed


def report_refusal(launch: Launch, explanation: str) -> None:
    """The one message that ends a run."""
    if launch.log_format == "json":
        logging.getLogger("workerkit").critical("%s", explanation)
    else:
        note(f"error: {explanation}")


def on_stop_signals(first: Callable[[], None], second: Callable[[int], None]) -> None:
    """SIGTERM or Ctrl-C. `second` is given the exit status that a shell expects."""
    first_at: float | None = None

    def handle(number: int, _: object) -> None:
        nonlocal first_at
        if first_at is None:
            first_at = time.monotonic()
            first()
        # Wrappers such as `timeout` send one signal twice: to the process, then to its group.
        elif time.monotonic() - first_at > _ECHO:
            second(128 + number)

    for number in signals_named("SIGINT", "SIGTERM", "SIGBREAK"):
        signal.signal(number, handle)


def signals_named(*names: str) -> list[signal.Signals]:
    """Those of them that this platform has."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]
