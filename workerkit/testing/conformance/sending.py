"""Connecting, sending and counting."""

import time
from dataclasses import astuple
from urllib.parse import urlsplit

import anyio
import pytest

from workerkit.backends import Outgoing, Role
from workerkit.errors import BrokerError
from workerkit.message import FRESH, HeaderValue
from workerkit.testing.conformance.rig import LONG, PATIENCE, Rig, Subject, Suite, ids, numbered

HEADERS: dict[str, HeaderValue] = {
    "text": "naïve '\"\\ 日本\n",
    "digits": "12",
    "empty": "",
    "bytes": b"\x00\xff",
    "ascii bytes": b"abc",
    "int": -(2**63),
    "float": 2.0,
    "fraction": 0.1 + 0.2,
    "bool": True,
    "none": None,
}


class Sending(Suite):
    async def test_it_describes_itself(self, rig: Rig) -> None:
        await rig.backend.ping()
        assert rig.backend.system
        lines = await rig.backend.warnings(rig.queue) + rig.backend.topology(rig.queue)
        assert all(isinstance(line, str) for line in lines)

    async def test_an_exception_leaves_open_as_itself(self, subject: Subject) -> None:
        backend = subject.build()
        with pytest.raises(ZeroDivisionError):
            async with backend.open():
                await backend.ping()
                raise ZeroDivisionError

    async def test_an_unreachable_broker_raises_broker_errors(self, subject: Subject) -> None:
        if subject.unreachable is None:
            pytest.skip("no unreachable broker was described")
        password = urlsplit(subject.unreachable.url[0]).password
        backend = subject.build(subject.unreachable)
        outgoing = Outgoing(["a"], [b"a"])
        async with backend.open():
            for call in (
                backend.ping,
                lambda: backend.send(subject.queue, outgoing),
                lambda: backend.stats(subject.queue),
                backend.consumer(subject.queue, Role.WORKER).attach,
            ):
                with anyio.fail_after(PATIENCE), pytest.raises(BrokerError) as raised:
                    await call()
                assert not password or password not in str(raised.value)
        assert not outgoing.maybe_sent
        assert not outgoing.confirmed

    async def test_messages_wait_in_order_for_a_first_consumer(self, rig: Rig) -> None:
        sent = numbered(1003)
        await rig.send(*sent[:1000])
        await rig.send(*sent[1000:])
        messages = await rig.take(await rig.consumer(), len(sent))
        assert ids(messages) == sent
        assert [message.body.decode() for message in messages] == sent
        assert {(message.queue, message.history) for message in messages} == {(rig.queue, FRESH)}

    async def test_what_the_producer_set_arrives_with_its_types(self, rig: Rig) -> None:
        id = "naïve '\"\\ 日本"
        await rig.send(id, headers=HEADERS, content_type="text/x-é", correlation_id="c 1")
        [message] = await rig.take(await rig.consumer())
        assert (message.id, message.correlation_id) == (id, "c 1")
        assert message.content_type == "text/x-é"
        assert dict(message.headers) == HEADERS
        assert all(type(message.headers[name]) is type(value) for name, value in HEADERS.items())
        assert not message.annotations
        sent_at = message.envelope.sent_at
        assert sent_at is None or abs(sent_at - time.time()) < LONG

    @pytest.mark.parametrize("content_type", [None, "application/json"])
    async def test_nothing_is_added(self, rig: Rig, content_type: str | None) -> None:
        await rig.send("a", content_type=content_type)
        [message] = await rig.take(await rig.consumer())
        assert (message.content_type, message.correlation_id) == (content_type, None)
        assert not message.headers

    async def test_bodies_arrive_byte_for_byte(self, rig: Rig) -> None:
        bodies = [b"", b"\x00", bytes(range(256)), b"", b"\xff\xfe\x00a", b"\x80" * 2_000_000, b""]
        consumer = await rig.consumer()
        await rig.backend.send(rig.queue, Outgoing(numbered(len(bodies)), bodies))
        messages = await rig.take(consumer, len(bodies))
        assert [message.body for message in messages] == bodies
        assert {type(message.body) for message in messages} == {bytes}
        await rig.send("alone", body=b"")
        assert (await rig.take(consumer))[0].body == b""

    async def test_equal_ids_are_separate_messages(self, rig: Rig) -> None:
        consumer, [first, second] = await rig.held("twin", "twin")
        assert await rig.settle(consumer, accepted=[first]) == []
        assert await rig.settle(consumer, released=[second]) == []
        assert ids(await rig.take(consumer)) == ["twin"]
        await rig.expect_nothing(consumer)

    async def test_queues_are_apart(self, rig: Rig) -> None:
        consumer = await rig.consumer()
        await rig.backend.send(f"{rig.queue}-other", Outgoing(["a"], [b"a"]))
        await rig.expect_nothing(consumer)
        await rig.expect_stats()

    async def test_sends_may_overlap(self, rig: Rig) -> None:
        async with anyio.create_task_group() as tasks:
            for id in numbered(100):
                tasks.start_soon(rig.send, id)
        consumer = await rig.consumer()
        assert sorted(ids(await rig.take(consumer, 100))) == numbered(100)
        await rig.expect_nothing(consumer)

    async def test_a_cancelled_send_tells_what_may_have_arrived(self, rig: Rig) -> None:
        consumer, _ = await rig.held("first")
        must, may = {"last"}, {"last"}
        for number, timeout in enumerate([0, 0.0001, 0.0005, 0.001, 0.002, 0.005, 0.02]):
            outgoing = Outgoing([f"{number}-{id}" for id in numbered(20)], [b"x"] * 20)
            with anyio.move_on_after(timeout) as scope:
                await rig.backend.send(rig.queue, outgoing)
            confirmed = outgoing.confirmed if scope.cancelled_caught else range(20)
            must.update(outgoing.ids[position] for position in confirmed)
            may.update(outgoing.ids if outgoing.maybe_sent else ())
        await rig.send("last")
        arrived: set[str] = set()
        while not must <= arrived:
            arrived.update(ids(await rig.receive(consumer, 200, None)))
        assert arrived <= may | must

    async def test_a_delay_is_never_early_nor_behind_a_longer_one(self, rig: Rig) -> None:
        consumer = await rig.consumer()
        await rig.send("longest", delay=45 * 86400)
        await rig.send("long", delay=LONG)
        started = time.monotonic()
        delays = {"b": 0.3, "a": 0.11}
        for id, delay in delays.items():
            await rig.send(id, delay=delay, headers={"id": id})
        while delays:
            [message] = await rig.take(consumer)
            assert time.monotonic() - started >= delays.pop(message.id)
            assert (message.history, dict(message.headers)) == (FRESH, {"id": message.id})
        await rig.expect_nothing(consumer)

    async def test_a_delay_outlives_its_sender(self, rig: Rig) -> None:
        sender = rig.subject.build()
        async with sender.open():
            await sender.send(rig.queue, Outgoing(["a"], [b"a"], delay=0.1))
        assert ids(await rig.take(await rig.consumer())) == ["a"]

    async def test_an_unused_queue_counts_nothing(self, rig: Rig) -> None:
        assert not any(astuple(await rig.backend.stats(rig.queue)))

    async def test_stats_count_each_state(self, rig: Rig) -> None:
        await rig.bury("dead")
        await rig.held("held 1", "held 2")
        await rig.send(*numbered(3), delay=LONG)
        await rig.send(*numbered(4))
        await rig.expect_stats(ready=4, delayed=3, held=2, dead=1)

    async def test_a_delay_that_is_over_counts_as_ready(self, rig: Rig) -> None:
        await rig.send("a", delay=0.02)
        await anyio.sleep(0.05)
        await rig.expect_stats(ready=1)
