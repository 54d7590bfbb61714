"""A waiting consumer is woken by what others do, not by its own look every few seconds."""

import asyncio

import pytest

from tests.brokers import wait_until
from tests.redis.rigs import rig_for
from tests.support import eventually
from workerkit.annotations import NO_ANNOTATIONS
from workerkit.backends import Role, Sweep
from workerkit.backends.redis import consumer as consumer_module
from workerkit.message import FRESH, History
from workerkit.settlements import Return
from workerkit.testing.conformance.rig import LONG, PATIENCE

EVENTS = {
    "publish": lambda rig, holder, held: rig.send("new"),
    "delayed publish": lambda rig, holder, held: rig.send("new", delay=0.05),
    "retry": lambda rig, holder, held: rig.settle(
        holder, returned=[Return(held[0], History(failures=1), NO_ANNOTATIONS, 0.05)]
    ),
    "release": lambda rig, holder, held: rig.settle(holder, released=held),
    "redrive": lambda rig, holder, held: rig.sweep(Sweep.REDRIVE),
    "shortened lease": lambda rig, holder, held: rig.run_out(holder, held),
    "close": lambda rig, holder, held: rig.close(holder),
}


@pytest.fixture
def long_waits(monkeypatch):
    """Makes the periodic look never come, and lists the waits that it would have ended."""
    waits, kind = [], consumer_module.RedisConsumer
    wait, take_on_waking = kind._wait, kind._take_on_waking

    async def patient(self, seconds, cursors):
        if seconds > 0.2:
            waits.append(seconds)
            seconds = LONG
        await wait(self, seconds, cursors)

    async def patient_taking(self, lull, *arguments):
        if lull.milliseconds > 200:
            waits.append(lull.milliseconds / 1000)
            lull = lull._replace(milliseconds=int(LONG * 1000))
        return await take_on_waking(self, lull, *arguments)

    monkeypatch.setattr(consumer_module, "_BLOCK", LONG)
    monkeypatch.setattr(kind, "_wait", patient)
    monkeypatch.setattr(kind, "_take_on_waking", patient_taking)
    return waits


@pytest.mark.parametrize(
    ("role", "wait", "event"),
    [
        *((Role.WORKER, wait, event) for wait in (None, LONG) for event in EVENTS),
        (Role.SOLE, None, "close"),
        (Role.SOLE, None, "shortened lease"),
    ],
)
async def test_a_waiting_consumer_is_woken(server, queue, long_waits, role, wait, event):
    async with rig_for(server.url, queue) as rig:
        await rig.bury("dead")
        holder, held = await rig.held("held", role=role)
        waiting = asyncio.create_task(rig.receive(await rig.consumer(role), 1, wait))
        await eventually(lambda: long_waits)
        await EVENTS[event](rig, holder, held)
        assert len(await asyncio.wait_for(waiting, PATIENCE)) == 1


async def test_an_abandoned_wait_leases_nothing_afterwards(server, queue, long_waits):
    async with rig_for(server.url, queue) as rig:
        waiting = asyncio.create_task(rig.receive(await rig.consumer(), 10, None))
        await eventually(lambda: long_waits)
        waiting.cancel()
        await asyncio.wait([waiting])
        await rig.send("a")
        await rig.expect_stats(ready=1)
        assert (await rig.take(await rig.consumer()))[0].history == FRESH


async def test_what_an_abandoned_wait_had_leased_is_handed_back(server, cli, queue, long_waits):
    async with rig_for(server.url, queue) as rig:
        blocked = cli.info()["blocked_clients"]
        waiting = asyncio.create_task(rig.receive(await rig.consumer(), 10, None))
        await eventually(lambda: long_waits and cli.info()["blocked_clients"] > blocked)
        # This blocks the event loop, as a worker that has gone silent would be.
        cli.pipeline().xadd(queue, {"body": "a"}).xadd(queue, {"body": "b"}).execute()
        wait_until(lambda: cli.xpending(queue, "workerkit")["pending"], "the lease")
        assert cli.xpending(queue, "workerkit")["pending"] == 1
        waiting.cancel()
        await asyncio.wait([waiting])
        await rig.expect_stats(ready=2)
        messages = await rig.take(await rig.consumer(), 2)
        assert [(m.body, m.history.lost) for m in messages] == [(b"a", 0), (b"b", 0)]
