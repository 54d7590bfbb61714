"""The four things that can become of a message. Each is checked when it is built."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from workerkit.annotations import Annotations
from workerkit.durations import Duration, delay_seconds, require_aware


class Outcome:
    """The base of `Accept`, `Discard`, `Requeue` and `Retry`."""

    __slots__ = ()

    def _fill(self, **fields: object) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True, slots=True)
class Accept(Outcome):
    """Remove the message."""


@dataclass(frozen=True, slots=True, init=False)
class Discard(Outcome):
    """Keep the message as a dead letter."""

    reason: str
    annotations: Annotations

    def __init__(self, reason: str = "", *, annotations: Mapping[str, Any] | None = None) -> None:
        self._fill(reason=str(reason), annotations=Annotations.checked(annotations))


@dataclass(frozen=True, slots=True, init=False)
class Requeue(Outcome):
    """Make the message ready again now. Repeats back off up to a second."""

    annotations: Annotations
    failed: bool

    def __init__(
        self, *, annotations: Mapping[str, Any] | None = None, failed: bool = False
    ) -> None:
        self._fill(annotations=Annotations.checked(annotations), failed=bool(failed))


@dataclass(frozen=True, slots=True, init=False)
class Retry(Outcome):
    """Have the broker hold the message: `after` a time, until `at`, or by the policy's backoff."""

    after: float | None
    at: datetime | None
    annotations: Annotations
    failed: bool

    def __init__(
        self,
        after: Duration | None = None,
        *,
        at: datetime | None = None,
        annotations: Mapping[str, Any] | None = None,
        failed: bool = True,
    ) -> None:
        if after is not None and at is not None:
            raise ValueError("give Retry either `after` or `at`, not both")
        self._fill(
            after=None if after is None else delay_seconds(after),
            at=None if at is None else require_aware(at),
            annotations=Annotations.checked(annotations),
            failed=bool(failed),
        )
