import itertools
import threading
import time

import pytest

from tests.support import assert_empty, eventually, running


@pytest.mark.parametrize("plain", [False, True])
async def test_an_outage_costs_few_attempts_and_the_queue_drains_after_it(new_app, queue, plain):
    app = new_app("[policies.patient]\nmax_attempts = 50")
    done, failed, mended = [], [], threading.Event()

    def handle(number: int):
        if len(done) >= 500 and not mended.is_set():
            failed.append(time.monotonic())
            raise ConnectionError
        done.append(number)

    async def handle_async(number: int):
        handle(number)

    breaker = {"failures": 5, "cooldown": "200ms"}
    app.handler(queue, policy="patient", concurrency=4, breaker=breaker)(
        handle if plain else handle_async
    )
    async with running(app):
        await app.publish_many(queue, range(2000))
        await eventually(lambda: len(failed) >= 5 + 3 + 3)
        mended.set()
        await eventually(lambda: len(done) == 2000)
    # Past the five, and the three that may have been running, each is a probe after a cooldown.
    probes = failed[8:]
    assert all(later - earlier >= 0.19 for earlier, later in itertools.pairwise(probes))
    assert sorted(done) == list(range(2000))
    async with app:
        await assert_empty(app, queue)


async def test_failures_between_successes_do_not_open_it(local_app, queue):
    seen = []

    @local_app.handler(queue, concurrency=1, breaker={"failures": 2, "cooldown": "1h"})
    async def handle(payload):
        seen.append(payload)
        if len(seen) % 2:
            raise ConnectionError

    async with running(local_app):
        await local_app.publish_many(queue, range(20))
        await eventually(lambda: len(seen) >= 20)
