"""Turns deliveries into messages. This is the hot path: a first delivery is not decoded at all."""

from workerkit.backends.rabbitmq.amqp import sections
from workerkit.backends.rabbitmq.amqp.codec import encoding, skip
from workerkit.backends.rabbitmq.amqp.links import Delivery, Receiver
from workerkit.backends.rabbitmq.record import KEY
from workerkit.backends.rabbitmq.stored import Stored
from workerkit.message import Envelope, Message

_SHORT_DATA, _LONG_DATA = sections.DATA + b"\xa0", sections.DATA + b"\xb0"
_BARE = (sections.PROPERTIES, sections.APPLICATION)
_RECORD_KEY = KEY.encode()
# RabbitMQ's header on a first delivery ends with first-acquirer true and delivery-count 0.
_FIRST_DELIVERY = b"\x41\x43"


class Receipt:
    """A delivery on a link. `tail` is the encoded body, unless that is just one data section."""

    __slots__ = ("_stored", "head", "id", "link", "queue", "settling", "tail")

    def __init__(self, queue: str, link: Receiver, id: int, head: bytes, tail: bytes | None):
        self.queue = queue
        self.link = link
        self.id = id
        self.head = head
        self.tail = tail
        self.settling = False  # in a call that has not returned, or that raised and may be repeated
        self._stored: Stored | None = None

    @property
    def stored(self) -> Stored:
        if self._stored is None:
            self._stored = Stored(self.queue, sections.read_head(self.head))
        return self._stored

    def envelope(self) -> Envelope:
        return self.stored.envelope()

    def encoded_body(self, body: bytes) -> bytes:
        return sections.DATA + encoding.encode_binary(body) if self.tail is None else self.tail


def unpack(
    queue: str, link: Receiver, deliveries: list[Delivery]
) -> tuple[list[Message], list[Message]]:
    """All the messages, now held and `FRESH`; and those whose history has to be looked into."""
    messages, with_a_past = [], []
    hold, read = link.held.add, Receipt.envelope
    # The broker's own sections come first, and are mostly the same from one message to the next.
    fresh_start, fresh_size = b"\xff", 0
    for id, payload in deliveries:
        fresh = payload.startswith(fresh_start)
        if fresh:
            at = fresh_size
        else:
            at, fresh = _skip_brokers_sections(payload)
            if fresh:
                fresh_start, fresh_size = payload[: at + 3], at
        size = len(payload)
        while at + 8 <= size and payload.startswith(_BARE, at):
            if payload[at + 3] & 0xFE == 0xC0:  # a short list or map
                at += 5 + payload[at + 4]
            else:
                at = skip(payload, at + 3)
        tail = None
        if (
            at + 5 <= size
            and payload.startswith(_SHORT_DATA, at)
            and at + 5 + payload[at + 4] == size
        ):
            body = payload[at + 5 :]
        elif payload.startswith(_LONG_DATA, at) and skip(payload, at + 3) == size:
            body = payload[at + 8 :]
        else:
            at, fresh = sections.read_head(payload).size, False
            tail = payload[at:]
            body = sections.read_body(tail)
        message = Message(queue, body, Receipt(queue, link, id, payload[:at], tail), read)
        hold(id)
        messages.append(message)
        if not fresh:
            with_a_past.append(message)
    return messages, with_a_past


def _skip_brokers_sections(payload: bytes) -> tuple[int, bool]:
    """Where the header and annotations end, and whether they show a first delivery."""
    if not payload.startswith(sections.HEADER):
        return 0, False
    at = skip(payload, 3)
    first = payload.endswith(_FIRST_DELIVERY, 0, at)
    if payload.startswith(sections.ANNOTATIONS, at):
        at = skip(payload, at + 3)
    return at, first and payload.find(_RECORD_KEY, 0, at) < 0
