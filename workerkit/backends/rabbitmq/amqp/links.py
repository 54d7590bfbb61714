"""The two ends of a link: a sender with confirmations, and a receiver with credit."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count, islice
from typing import TYPE_CHECKING, Any

from workerkit.backends.leases import fitting
from workerkit.backends.rabbitmq.amqp import failures
from workerkit.backends.rabbitmq.amqp.codec import wire
from workerkit.clock import Signal
from workerkit.errors import BrokerError, ErrorKind

if TYPE_CHECKING:
    from workerkit.backends.rabbitmq.amqp.session import Session

SERIAL = 0xFFFFFFFF  # counts and ids wrap around at 32 bits
Delivery = tuple[int, bytes]  # its id and its encoded message
_numbers = count()


class Link:
    """Once `error` is set the link is over. `subject` names its queue or exchange in errors."""

    def __init__(self, session: "Session", subject: str, name: str | None, **attach: Any) -> None:
        self.session = session
        self.subject = subject
        self.name = name or f"workerkit-{next(_numbers)}"
        self.handle = next(n for n in count() if n not in session.links)
        self.error: BrokerError | None = session.error
        self.changed = Signal()
        self.count = 0  # AMQP's delivery-count
        self.attached = self._leaving = False
        session.links[self.handle] = self
        session.send(wire.Attach(self.name, self.handle, **attach))

    def check(self) -> None:
        if self.error:
            raise failures.again(self.error)

    async def answer(self, condition: Callable[[], object]) -> None:
        """Wait for what the broker owes us. If it does not come, the session is given up."""
        if not await failures.in_time(self.changed, lambda: self.error or condition()):
            self.session.end(failures.silence(self.subject))
        self.check()

    def detach(self) -> None:
        if not self._leaving:
            self._leaving = True
            self.session.send(wire.Detach(self.handle, closed=True))

    def fail(self, error: BrokerError) -> None:
        self.error = self.error or error
        self.changed.notify()

    def on_attach(self, frame: wire.Attach) -> None:
        # A refusal is an attach without the broker's end, and then a detach that says why.
        self.attached = (frame.target if frame.role else frame.source) is not None
        self.changed.notify()

    def on_detach(self, frame: wire.Detach) -> None:
        self.detach()
        otherwise = ErrorKind.REFUSED if frame.error else ErrorKind.CONNECTION
        self.fail(failures.refusal(frame.error, self.subject, otherwise))

    def on_flow(self, frame: wire.Flow) -> None:
        raise NotImplementedError

    def on_alarm(self) -> None:
        self.changed.notify()


class Batch:
    """Encoded messages on their way to one address. The counts hold even if the wait is cut off."""

    __slots__ = ("changed", "confirmed", "error", "payloads", "refused", "sender", "sent")

    sender: "Sender"

    def __init__(self, payloads: Sequence[bytes]) -> None:
        self.payloads = payloads
        self.sent = self.refused = 0
        self.confirmed: list[int] = []  # positions
        self.error: BrokerError | None = None
        self.changed = Signal()

    @property
    def in_doubt(self) -> int:
        return self.sent - self.refused - len(self.confirmed)

    def refuse(self, state: wire.DeliveryState | None) -> None:
        self.refused += 1
        subject = self.sender.subject
        if isinstance(state, wire.Released):
            text = f"RabbitMQ has no queue for a message sent to {subject}"
            self.stop(BrokerError(text, ErrorKind.NOT_FOUND, code="released", subject=subject))
        elif isinstance(state, wire.Rejected) and state.error:
            self.stop(failures.refusal(state.error, subject, ErrorKind.REFUSED))
        else:
            text = f"RabbitMQ refused a message sent to {subject}: a queue is full or unavailable"
            self.stop(BrokerError(text, code="rejected", subject=subject))

    def stop(self, error: BrokerError | None) -> None:
        """Send no more of it."""
        self.error = self.error or error
        if self.sent < len(self.payloads) and self in self.sender.batches:
            self.sender.batches.remove(self)
        self.changed.notify()


class Sender(Link):
    def __init__(self, session: "Session", address: str, subject: str, pair: str | None = None):
        """`pair` names a link pair for requests, which are sent settled."""
        self.presettled = pair is not None
        self.credit = 0
        self.max_message_size: int | None = None
        self.batches: deque[Batch] = deque()  # those with something left to send
        self.open: set[Batch] = set()
        super().__init__(
            session,
            subject,
            pair,
            role=False,
            snd_settle_mode=int(self.presettled),
            source=wire.Source(address if pair else None),
            target=wire.Target(address),
            initial_delivery_count=0,
            properties={"paired": True} if pair else None,
        )

    def start(self, batch: Batch) -> None:
        self.check()
        if self.session.blocked:
            raise failures.alarm(self.subject)
        batch.sender = self
        self.batches.append(batch)
        self.session.waiting[self] = None
        self.session.pump()
        if len(self.open) == 1:  # alone, so there is nothing to share a write with
            self.session.connection.flush()

    async def send(self, batch: Batch) -> None:
        """Return once the broker has confirmed every message; else raise."""

        def finished() -> bool:
            if batch.error:
                stuck = self.error or (self.session.blocked and self.session.mid_message)
                return bool(stuck) or not batch.in_doubt
            return len(batch.confirmed) == len(batch.payloads)

        self.open.add(batch)
        try:
            if not self.attached:
                await self.answer(lambda: self.attached)
            self._check_size(max(map(len, batch.payloads)))
            self.start(batch)
            try:
                if not await failures.in_time(batch.changed, finished):
                    batch.stop(failures.silence(self.subject))
            finally:
                batch.stop(None)
        finally:
            self.open.discard(batch)
        if batch.error and len(batch.confirmed) < len(batch.payloads):
            raise failures.again(batch.error)

    def _check_size(self, size: int) -> None:
        if self.max_message_size and size > self.max_message_size:
            raise BrokerError(
                f"a message of {size} bytes, with its headers, is over RabbitMQ's "
                f"max_message_size of {self.max_message_size}",
                code="amqp:link:message-size-exceeded",
                subject=self.subject,
            )

    def fail(self, error: BrokerError) -> None:
        super().fail(error)
        self.batches.clear()
        for batch in self.open:
            batch.error = batch.error or error
            batch.changed.notify()
            if not self.session.error:
                self.session.forget(batch)

    def on_attach(self, frame: wire.Attach) -> None:
        self.max_message_size = frame.max_message_size
        super().on_attach(frame)

    def on_flow(self, frame: wire.Flow) -> None:
        in_flight = (self.count - (frame.delivery_count or 0)) & SERIAL
        self.credit = (frame.link_credit or 0) - in_flight

    def on_alarm(self) -> None:
        for batch in self.open:
            batch.error = batch.error or failures.alarm(self.subject)
            batch.changed.notify()
        self.batches.clear()


class Receiver(Link):
    def __init__(self, session: "Session", address: str, subject: str, pair: str | None = None):
        self.arrived: deque[Delivery] = deque()
        self.buffered = 0  # bytes in `arrived`
        self.max_buffered = 64 << 20
        self.held: set[int] = set()  # deliveries that were handed out and are not yet settled
        self.draining = False
        self.available = 0  # messages that the queue had ready at the end of the last drain
        self.interruptions = 0  # times that the broker made another single consumer active
        self._limit = 0  # the `count` at which our credit runs out
        self._woke_at = 0.0
        session.receiver = self
        super().__init__(
            session,
            subject,
            pair,
            role=True,
            snd_settle_mode=int(pair is not None),
            source=wire.Source(address),
            target=wire.Target(address if pair else None),
            properties={"paired": True} if pair else None,
        )

    @property
    def credit(self) -> int:
        return max(0, self._limit - self.count)

    @property
    def full(self) -> bool:
        return self.buffered > max(0, self.max_buffered) and not self.draining

    def grant(self, credit: int, *, drain: bool = False) -> None:
        """Replace the credit, unless a drain is under way: RabbitMQ could lose that drain."""
        if not self.draining:
            self._limit, self.draining = self.count + credit, drain
            count = self.count & SERIAL
            self.session.flow(
                handle=self.handle, delivery_count=count, link_credit=credit, drain=drain
            )

    async def drain(self, credit: int) -> None:
        """Get up to this many of the messages that are ready now, and leave no credit behind."""
        await self.answer(lambda: not self.draining)
        self.grant(credit, drain=True)
        await self.answer(lambda: not self.draining)

    def after_reading(self) -> None:
        """Whoever drains waits for the end, and meanwhile needs only a sign of life."""
        now = time.monotonic()
        if not self.draining or now - self._woke_at > failures.PATIENCE / 25:
            self._woke_at = now
            self.changed.notify()

    def take(self, count: int, max_bytes: float = float("inf")) -> list[Delivery]:
        arrived = self.arrived
        if len(arrived) <= count and self.buffered <= max_bytes:
            taken, size = list(arrived), self.buffered
            arrived.clear()
        else:
            sizes = [len(payload) for _, payload in islice(arrived, count)]
            taken = [arrived.popleft() for _ in range(fitting(sizes, max_bytes))]
            size = sum(sizes[: len(taken)])
        self.buffered -= size
        self.session.reopen_window()
        return taken

    def settle(self, ids: Sequence[int], state: wire.DeliveryState) -> None:
        self.held.difference_update(ids)
        if not self.error:
            self.session.settle(ids, state)

    async def close(self) -> None:
        """Detach first: only then does the broker pass on the settlements that it has queued."""
        try:
            self.detach()
            await failures.in_time(self.changed, lambda: self.error)
        finally:
            self.session.end()

    def fail(self, error: BrokerError) -> None:
        super().fail(error)
        self.held.clear()
        self.arrived.clear()
        self.buffered = 0

    def on_attach(self, frame: wire.Attach) -> None:
        self.count = self._limit = frame.initial_delivery_count or 0
        super().on_attach(frame)

    def on_flow(self, frame: wire.Flow) -> None:
        if frame.drain and frame.delivery_count is not None:
            self.count = self._limit = frame.delivery_count
            self.draining, self.available = False, frame.available or 0
        if (frame.properties or {}).get("rabbitmq:active") is False:
            self.interruptions += 1

    def on_taken_back(self, ids: Sequence[int]) -> None:
        """From 4.3, the consumer timeout releases deliveries and stalls us until we settle them."""
        gone = set(ids)
        self.arrived = deque(delivery for delivery in self.arrived if delivery[0] not in gone)
        self.buffered = sum(len(payload) for _, payload in self.arrived)
        self.settle(ids, wire.Released())
