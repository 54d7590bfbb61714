"""What a backend is told to do with the messages that it handed out.

A policy has already worked out the counts, annotations and delay; a backend only stores them.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from workerkit.annotations import Annotations
from workerkit.message import DeadLetter, Death, History, Message


class Return(NamedTuple):
    """Back to the queue after `delay` seconds, with this history and all of these annotations."""

    message: Message
    history: History
    annotations: Annotations
    delay: float

    @property
    def spent_an_attempt(self) -> bool:
        return self.history.failures > self.message.history.failures


class Burial(NamedTuple):
    """To the dead letters, with all of these annotations."""

    message: Message
    death: Death
    annotations: Annotations

    @property
    def letter(self) -> DeadLetter:
        message = self.message
        envelope = message.envelope._replace(annotations=self.annotations)
        return DeadLetter.of(message.queue, message.body, envelope, self.death)


# What a policy decides for one message. None accepts it.
Verdict = Return | Burial | None


@dataclass(slots=True)
class Settlements:
    """Mixed outcomes for one trip to the broker."""

    accepted: list[Message] = field(default_factory=list)
    returned: list[Return] = field(default_factory=list)
    buried: list[Burial] = field(default_factory=list)
    # Handed back: ready at once, ahead of newer messages if the broker can, marked redelivered,
    # and with no count changed. The charge of `Consumer.mark_alone` is taken back.
    released: list[Message] = field(default_factory=list)

    def add(self, message: Message, verdict: Verdict) -> None:
        if verdict is None:
            self.accepted.append(message)
        elif isinstance(verdict, Return):
            self.returned.append(verdict)
        else:
            self.buried.append(verdict)

    def extend(self, others: "Settlements") -> None:
        self.accepted += others.accepted
        self.returned += others.returned
        self.buried += others.buried
        self.released += others.released

    def of(self, chosen: Callable[[Message], bool]) -> "Settlements":
        """Those of the chosen messages."""
        return Settlements(
            list(filter(chosen, self.accepted)),
            [verdict for verdict in self.returned if chosen(verdict.message)],
            [verdict for verdict in self.buried if chosen(verdict.message)],
            list(filter(chosen, self.released)),
        )

    def without(self, messages: Collection[Message]) -> "Settlements":
        return self.of(lambda message: message not in messages) if messages else self

    def messages(self) -> list[Message]:
        others = [verdict.message for verdict in self.returned]
        others += [verdict.message for verdict in self.buried]
        return self.accepted + others + self.released

    def __len__(self) -> int:
        return len(self.accepted) + len(self.returned) + len(self.buried) + len(self.released)
