"""A waiting consumer is woken by what others do, not by its own look every few seconds."""

import asyncio

import pytest

from tests.redis.rigs import rig_for
from tests.support import eventually
from workerkit.annotations import NO_ANNOTATIONS
from workerkit.backends import Role, Sweep
from workerkit.backends.redis import consumer as consumer_module
from workerkit.message import History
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
    waits, wait = [], consumer_module.RedisConsumer._wait

    async def patient(self, seconds, cursors):
        if seconds > 0.2:
            waits.append(seconds)
            seconds = LONG
        await wait(self, seconds, cursors)

    monkeypatch.setattr(consumer_module, "_BLOCK", LONG)
    monkeypatch.setattr(consumer_module.RedisConsumer, "_wait", patient)
    return waits


@pytest.mark.parametrize(
    ("role", "event"),
    [
        *((Role.WORKER, event) for event in EVENTS),
        (Role.SOLE, "close"),
        (Role.SOLE, "shortened lease"),
    ],
)
async def test_a_waiting_consumer_is_woken(server, queue, long_waits, role, event):
    async with rig_for(server.url, queue) as rig:
        await rig.bury("dead")
        holder, held = await rig.held("held", role=role)
        waiting = asyncio.create_task(rig.take(await rig.consumer(role)))
        await eventually(lambda: long_waits)
        await EVENTS[event](rig, holder, held)
        assert len(await asyncio.wait_for(waiting, PATIENCE)) == 1
