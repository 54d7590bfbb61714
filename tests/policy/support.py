from hypothesis import settings

from workerkit.annotations import Annotations
from workerkit.clock import Clock
from workerkit.config import Loaded, Settings
from workerkit.message import Envelope, History, Message
from workerkit.policy import build_policies

NOW = 1_700_000_000.0  # Tue, 14 Nov 2023 22:13:20 GMT
seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


class StoppedClock(Clock):
    unix_time = staticmethod(lambda: NOW)


def policies(**written):
    return build_policies(Loaded(Settings(policies=written)), StoppedClock())


def policy(*rules, **keys):
    """A default policy that waits 7 seconds unless told otherwise."""
    default = {"backoff": {"kind": "fixed", "initial": 7}, "rules": rules, **keys}
    return policies(default=default)["default"]


def message(annotations=None, **history):
    envelope = Envelope("id", annotations=Annotations.checked(annotations))
    return Message("q", b"{}", envelope, lambda receipt: receipt, History(**history))


def failure(kind=OSError, **attributes):
    error = kind("it broke")
    vars(error).update(attributes)
    return error
