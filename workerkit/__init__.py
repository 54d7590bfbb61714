"""Message workers: decorate a function, and a TOML policy settles what it returns or raises."""

from workerkit.app import App
from workerkit.client.queue import Queue
from workerkit.errors import (
    BadResult,
    BatchError,
    BrokerError,
    ConfigError,
    ErrorKind,
    HandlerStuck,
    HandlerTimeout,
    LeaseLost,
    PublishError,
    WorkerkitError,
)
from workerkit.events import (
    DeadLetterEvent,
    Delivery,
    ErrorEvent,
    Event,
    GapEvent,
    Quality,
    QualityEvent,
    Subscription,
)
from workerkit.handlers import Handlers
from workerkit.message import Cause, DeadLetter, Message, Stats
from workerkit.outcomes import Accept, Discard, Outcome, Requeue, Retry

__all__ = [
    "Accept",
    "App",
    "BadResult",
    "BatchError",
    "BrokerError",
    "Cause",
    "ConfigError",
    "DeadLetter",
    "DeadLetterEvent",
    "Delivery",
    "Discard",
    "ErrorEvent",
    "ErrorKind",
    "Event",
    "GapEvent",
    "HandlerStuck",
    "HandlerTimeout",
    "Handlers",
    "LeaseLost",
    "Message",
    "Outcome",
    "PublishError",
    "Quality",
    "QualityEvent",
    "Queue",
    "Requeue",
    "Retry",
    "Stats",
    "Subscription",
    "WorkerkitError",
]
