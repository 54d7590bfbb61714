"""One queue in one worker: attach, take in, drain. It joins the other parts of the runtime."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

import anyio
import anyio.lowlevel

from workerkit.backends import Backend, Role
from workerkit.errors import BrokerError, ErrorKind, HandlerStuck, WorkerkitError
from workerkit.events import DeadLetterEvent, Delivery, Event, Quality
from workerkit.message import Message
from workerkit.runtime.backoff import Backoff
from workerkit.runtime.call import Interruption
from workerkit.runtime.dispatch import Dispatcher
from workerkit.runtime.hooks import Hooks
from workerkit.runtime.isolation import Isolation
from workerkit.runtime.ledger import Ledger
from workerkit.runtime.link import Link
from workerkit.runtime.ordering import Ordering
from workerkit.runtime.plan import QueuePlan
from workerkit.runtime.reports import log_verdict
from workerkit.runtime.results import Judged
from workerkit.runtime.telemetry import QueueTelemetry
from workerkit.runtime.threads import call_on_loop
from workerkit.settlements import Return, Settlements

log = logging.getLogger("workerkit")

_UNWIND_TIME = 1.0  # for interrupted handlers to run their clean-up
_PARTING_TIME = 3.0  # for each last word with a broker that may be gone


class QueueWorker:
    """The `Subscription` that users see."""

    def __init__(
        self,
        plan: QueuePlan,
        system: str,
        isolation: Isolation,
        fail: Callable[[WorkerkitError], None],
        warn: Callable[[Sequence[str]], None],
    ) -> None:
        self._plan = plan
        self._fail = fail
        self._warn = warn
        self._telemetry = QueueTelemetry(system, plan.name)
        self.ledger = Ledger(plan, self._telemetry, self)
        self._hooks = Hooks(plan.hooks, self.ledger.changed)
        self.link = Link(self, self._hooks)
        self.dispatcher = Dispatcher(plan, self.ledger, self._telemetry, isolation, self)
        self._ordering: Ordering | None = None
        self._term: int | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._errors: dict[Message, BaseException] = {}  # for `on_dead_letter`
        self._paused = False
        self._stopping = False
        self._doubting_link = False
        self._hoarding = False
        self._asked_for = 0
        self.receiving = False
        self.settled = 0
        self.idle_since = plan.clock.now()

    # The public face

    @property
    def queue(self) -> str:
        return self._plan.name

    @property
    def quality(self) -> Quality:
        return self._quality_when_attached if self.link.up else Quality.MAYBE_STALE

    @property
    def _quality_when_attached(self) -> Quality:
        return Quality.STALE if self._ordering and self._ordering.stale else Quality.OK

    @property
    def unsettled(self) -> int:
        return len(self.ledger.held)

    @property
    def paused(self) -> bool:
        return self._paused

    def pause(self) -> None:
        self._paused = True
        call_on_loop(self._loop, self._regulate)

    def resume(self) -> None:
        self._paused = False
        call_on_loop(self._loop, self._regulate)

    def deliveries(self) -> Sequence[Delivery]:
        return [call.watched() for call in self.dispatcher.pool.running()]

    def __repr__(self) -> str:
        return f"<Subscription {self.queue!r}, {self.quality}, {self.unsettled} unsettled>"

    # Its life

    @property
    def hooks_pending(self) -> bool:
        """Whether a hook is running or waiting to run."""
        return bool(self._hooks.backlog or (self._ordering and self._ordering.hooks_running))

    async def run(self, backend: Backend) -> None:
        role = Role.SOLE if self._plan.settings.sequence else Role.WORKER
        self.ledger.consumer = backend.consumer(self.queue, role)
        self._intake = anyio.CancelScope()
        self._loop = asyncio.get_running_loop()
        async with anyio.create_task_group() as self._tasks:
            self._tasks.start_soon(self._hooks.serve_forever)
            self.ledger.start(self._tasks)
            self.dispatcher.start(self._tasks)
            try:
                self._regulate()
                await self._take_in(backend)
                await self._drain()
            finally:
                self.dispatcher.pool.close()
            self._tasks.cancel_scope.cancel()
        self.link.up = False
        with anyio.move_on_after(_PARTING_TIME), suppress(BrokerError):
            await self.ledger.consumer.close()
        if self.link.created:
            with anyio.move_on_after(max(self._plan.shutdown_timeout, _PARTING_TIME)):
                await self._hooks.call("on_destroy", Event(self))

    def stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            self._deadline = self._plan.clock.now() + self._plan.shutdown_timeout
            if self._loop is not None:
                self._regulate()

    @property
    def _wants_messages(self) -> bool:
        breaker = self.dispatcher.breaker
        return not (self._paused or self._stopping or (breaker and breaker.limit == 0))

    def _regulate(self) -> None:
        """Act on a pause, a stop or the breaker."""
        self.dispatcher.halt(self._paused or self._stopping)
        self.ledger.check_leases()
        self._intake.cancel()  # it starts over and looks again

    # Intake

    async def _take_in(self, backend: Backend) -> None:
        backoff = Backoff(self._plan.clock)
        failed = False
        while not self._stopping:
            with anyio.CancelScope() as self._intake:
                try:
                    if failed:
                        await backoff.pause()
                        failed = False
                    if not self.link.up or self._doubting_link:
                        await self._attach(backend)
                    if self._hoarding:
                        await self._give_back_surplus()
                    await self._receive_while_wanted()
                    await anyio.lowlevel.checkpoint_if_cancelled()
                    self._hand_back_waiting()
                    await self.ledger.consumer.rest()
                    await anyio.sleep_forever()
                except WorkerkitError as error:
                    failed = True
                    if not isinstance(error, BrokerError) or self.link.failed(error):
                        self._fail(error)
                    self.ledger.check_leases()

    async def _attach(self, backend: Backend) -> None:
        await self.ledger.consumer.attach()
        if not self.link.created:
            with suppress(BrokerError):  # advice is not worth failing for
                self._warn(await backend.warnings(self.queue))
            self.idle_since = self._plan.clock.now()
        self._doubting_link = False
        self.link.attached(self._quality_when_attached)

    async def _give_back_surplus(self) -> None:
        """The handlers have slowed down, so other workers may get to these sooner."""
        await self.ledger.consumer.rest()  # first, or a broker that pushes would send them back
        self.ledger.release(self._recall(self.ledger.surplus(self.dispatcher.pace.window)))
        self._hoarding, self._asked_for = False, 0

    async def _receive_while_wanted(self) -> None:
        ledger, settings = self.ledger, self._plan.settings
        if self._term is None:
            await self._hooks.flush()  # `on_create` comes before the first message
        while self._wants_messages:
            await anyio.lowlevel.checkpoint_if_cancelled()
            room = self._room()
            if not room:
                await ledger.changed.wait()
                continue
            self.receiving, self._asked_for = True, room
            try:
                messages = await ledger.consumer.receive(
                    room,
                    max_bytes=settings.prefetch_bytes - ledger.held_bytes,
                    lease=settings.visibility,
                    wait=None,
                )
            finally:
                self.receiving = False
            self._admit(messages)

    def _room(self) -> int:
        pace, breaker = self.dispatcher.pace, self.dispatcher.breaker
        held = len(self.ledger.held)
        # A dead letter whose hook has not run yet still takes up memory.
        taken = held + self._hooks.backlog
        if self.ledger.held_bytes >= self._plan.settings.prefetch_bytes:
            room = 0
        elif self._plan.settings.sequence:
            room = pace.ceiling - taken  # the only consumer hoards from nobody
        elif breaker and breaker.limit is not None:
            room = breaker.limit - held
        else:
            pace.update(self._plan.clock.now())
            room = pace.room(taken)
        if room <= 0 and self._ordering:
            self._ordering.make_room(held)
        return max(room, 0)

    def _admit(self, messages: Sequence[Message]) -> None:
        if self._term != self.ledger.consumer.term:
            self._begin_term()
        self._telemetry.received(messages)
        self.ledger.admit(messages)
        if self._ordering:
            self._ordering.offer(messages)
        else:
            self.dispatcher.dispatch(messages)

    def _begin_term(self) -> None:
        self._term = self.ledger.consumer.term
        if sequence := self._plan.settings.sequence:
            if self._ordering:
                self.ledger.release(self._recall())
                self._ordering.end_term()
            self._ordering = Ordering(
                self._plan, sequence, self._hooks, self._tasks, self.dispatcher.dispatch, self
            )

    def _hand_back_waiting(self) -> None:
        # A sequence keeps what waits: handing back part of it would shuffle it.
        if not self._ordering:
            self.ledger.release(self._recall())

    def _recall(self, chosen: Collection[Message] | None = None) -> list[Message]:
        recalled = self.dispatcher.recall(chosen)
        return self._ordering.recall(recalled, chosen) if self._ordering else recalled

    # The drain

    async def _drain(self) -> None:
        """Hand back what has not started, finish the rest in time, and hand back what is left."""
        clock, pool = self._plan.clock, self.dispatcher.pool
        last_batch = [] if self._paused else self.dispatcher.close_batch()
        self._hand_back_waiting()
        pool.force(last_batch)
        with anyio.move_on_after(_PARTING_TIME), suppress(BrokerError):
            await self.ledger.consumer.rest()
        with clock.move_on_after(max(0.0, self._deadline - clock.now())):
            await pool.idle()
            await self._hooks.flush()

        if late := pool.running():
            log.warning("%s: %d calls did not finish in time", self.queue, len(late))
        for call in late:
            if call.task is not None:
                call.interrupt(Interruption.SHUTDOWN)
        with anyio.move_on_after(_UNWIND_TIME):
            await pool.idle()
        left = self._recall()
        for call in pool.running():
            pool.give_up_on(call)
            left += call.messages
        self.ledger.release(left)

        with anyio.move_on_after(_PARTING_TIME):
            # A second look finds what was being marked to run alone, or came in meanwhile.
            await self.ledger.flush()
            self.ledger.release(self._recall())
            await self.ledger.flush()
        if self.ledger.held:
            log.warning(
                "%s: %d messages could not be settled, and come back when their leases end",
                *(self.queue, len(self.ledger.held)),
            )
        with anyio.move_on_after(max(self._deadline - clock.now(), _PARTING_TIME)):
            await self._hooks.flush()

    # What the other parts report

    def on_judged(self, judged: Judged) -> None:
        message, _, verdict = judged
        if verdict is not None:
            log_verdict(verdict, judged.error, self._plan.policy)
            if isinstance(verdict, Return):
                if self._ordering and self._ordering.retry_in_place(verdict):
                    return
            elif judged.error is not None:
                self._errors[message] = judged.error
        self.ledger.record(message, verdict)

    def on_settled(self, settlements: Settlements, not_held: Collection[Message]) -> None:
        self.idle_since = self._plan.clock.now()
        self.settled += len(settlements) - len(settlements.released)
        self.link.working()
        done = settlements.of(lambda m: m not in not_held) if not_held else settlements
        self._telemetry.settled(done)
        if self._hooks.wants("on_dead_letter"):
            for burial in done.buried:
                event = DeadLetterEvent(self, burial.letter, self._errors.get(burial.message))
                self._hooks.post("on_dead_letter", event)
        for burial in settlements.buried:
            self._errors.pop(burial.message, None)
        if self._ordering:
            self._ordering.settled(settlements)

    def on_replaced(self, message: Message, successor: Message | None) -> None:
        if successor is None:
            self.ledger.forget(
                self._ordering.recall([message], ()) if self._ordering else [message]
            )
            return
        self.ledger.replace(message, successor)
        if self._ordering:
            self._ordering.replace(message, successor)

    def on_leases_lost(self, messages: Collection[Message]) -> None:
        # Those that have started are reported when their settlement is refused.
        if waiting := self._recall(messages):
            log.warning("%s: %d waiting messages lost their leases", self.queue, len(waiting))
            self.ledger.forget(waiting)

    def on_renewed(self) -> None:
        if overdue := self.ledger.overdue():
            self.ledger.release(self._recall(overdue))
        pace = self.dispatcher.pace
        pace.update(self._plan.clock.now())
        too_much = self._asked_for > 2 * pace.window or self.ledger.surplus(pace.window)
        if too_much and self.link.up and not self._plan.settings.sequence:
            self._hoarding = True
            self._intake.cancel()

    def on_ledger_error(self, error: BrokerError) -> None:
        if error.kind is not ErrorKind.CONNECTION:
            self.link.report_once(error)
        # Intake may be waiting for room, and so not notice. Only its own try changes the quality.
        doubtful = error.kind in (ErrorKind.CONNECTION, ErrorKind.NOT_FOUND)
        if doubtful and self.link.up and not self.receiving and not self._doubting_link:
            self._doubting_link = True
            self._intake.cancel()

    def on_breaker_change(self) -> None:
        self._regulate()

    def on_stuck(self, error: HandlerStuck) -> None:
        self._fail(error)

    def report(self, error: BrokerError) -> None:
        self.link.report(error)

    def needs_heartbeat(self) -> bool:
        return self.link.up and bool(self._plan.settings.sequence or not self._wants_messages)
