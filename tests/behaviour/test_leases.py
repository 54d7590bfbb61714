"""A worker that was late with its leases, or lost them, does not overlap its own work."""

import asyncio
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from tests.faults.proxy import Proxy
from tests.support import assert_empty, eventually, running, settled
from workerkit import App, Message


@pytest.mark.parametrize("then_waits", [False, True])
@pytest.mark.parametrize("first_waits", [False, True])
async def test_blocking_the_loop_past_a_lease_runs_nothing_twice(
    app, queue, first_waits, then_waits
):
    calls = []

    @app.handler(queue, visibility=0.3)
    async def handle(message: Message):
        calls.append(message)
        if first_waits:
            await asyncio.sleep(0.05)
        time.sleep(0.5)
        if then_waits:
            await asyncio.sleep(0.1)

    async with running(app):
        await app.publish(queue, 1)
        await eventually(lambda: calls)
        await settled(app, queue)
    assert len(calls) == 1
    async with app:
        await assert_empty(app, queue)


@contextmanager
def behind_a_proxy(url):
    port = urlsplit(url).port
    with Proxy(port) as proxy:
        yield proxy, App(url=url.replace(f":{port}", f":{proxy.port}"))


async def test_an_outage_longer_than_the_lease_runs_nothing_twice(redis_url, queue):
    calls, gate = [], asyncio.Event()
    with behind_a_proxy(redis_url) as (proxy, app):

        @app.handler(queue, visibility=0.3)
        async def handle(number: int):
            calls.append(number)
            await gate.wait()

        async with running(app):
            await app.publish(queue, 0)
            for number in (1, 2, 3):
                await eventually(lambda: number - 1 in calls)  # noqa: B023
                proxy.refusing = True
                proxy.cut()
                await asyncio.sleep(0.4)
                proxy.refusing = False
                await app.publish(queue, number)
            await eventually(lambda: 3 in calls)
            gate.set()
    assert calls == [0, 1, 2, 3]


async def test_a_key_does_not_run_twice_at_once_after_a_lost_connection(rabbitmq_url, queue):
    steps, gate = [], asyncio.Event()
    with behind_a_proxy(rabbitmq_url) as (proxy, app):

        @app.handler(queue, sequence={"header": "seq"})
        async def handle(number: int, message: Message):
            steps.append(f"start {number}")
            if not message.redelivered:
                await gate.wait()
            steps.append(f"end {number}")

        async with running(app):
            for number in (1, 2):
                await app.publish(queue, number, headers={"seq": number})
            subscription = app.subscription(queue)
            await eventually(lambda: steps and subscription.unsettled == 2)
            proxy.cut()
            await eventually(lambda: subscription.unsettled > 2 or len(steps) > 1)
            await asyncio.sleep(0.2)
            gate.set()
            await eventually(lambda: "end 2" in steps)
    assert steps == ["start 1", "end 1", "start 1", "end 1", "start 2", "end 2"]
