import asyncio

import pytest

from tests.faults.apps.poisoned import POISON
from tests.support import assert_empty, dead_letters, eventually, make_app, running


async def test_five_kills_lose_nothing_and_blame_nobody(site, tmp_path, queue, workerkit_run):
    toml = f"""
    queues.{queue}.visibility = "1s"
    policies.default.max_attempts = 2  # so a kill that spent an attempt would make a dead letter
    policies.default.backoff = {{ kind = "fixed", initial = "100ms" }}
    """
    async with make_app(site.url, tmp_path, toml) as app:
        await app.publish_many(queue, range(10_000))
        notes = []
        for _ in range(5):
            worker = workerkit_run("retrying", "--in-process", "--log-level", "error")
            await eventually(lambda: len(worker.notes) >= 500)  # noqa: B023
            worker.kill()
            assert worker.notes[-1][2] > 0, "the worker held nothing when it was killed"
            notes += worker.notes
        left = set(range(10_000)) - {number for number, *_ in notes}
        assert left

        worker = workerkit_run("retrying", "--in-process", "--log-level", "error")
        await eventually(lambda: left <= {number for number, *_ in worker.notes})
        await eventually(lambda: not site.leftovers(queue))
        worker.stop()
        await assert_empty(app, queue)
    for number, attempt, _ in notes + worker.notes:
        assert attempt == (2 if number % 10 < 2 else 1)


@pytest.mark.parametrize("handler", ["async", "plain", "batch"])
async def test_only_the_message_that_kills_its_process_is_blamed(
    site, tmp_path, queue, workerkit_run, handler
):
    async with make_app(site.url, tmp_path, f"queues.{queue}.visibility = 1") as app:
        await app.publish_many(queue, range(1000))
        worker = workerkit_run("poisoned", handler=handler)

        async def is_buried():
            worker.check_alive()
            await asyncio.sleep(0.1)
            return (await app.queue(queue).stats()).dead

        await eventually(is_buried, timeout=150)
        await eventually(lambda: not site.leftovers(queue))
        worker.stop()
        [letter] = await dead_letters(app, queue, 1)
    assert (int(letter.body), letter.cause, letter.attempts) == (POISON, "crashed", 3)
    assert {number for (number,) in worker.notes} == set(range(1000))


async def test_one_lost_worker_does_not_make_its_window_run_singly(
    site, tmp_path, queue, workerkit_run
):
    app = make_app(site.url, tmp_path, f"queues.{queue} = {{ visibility = 1, concurrency = 50 }}")
    together, finished = asyncio.Barrier(50), []

    @app.handler(queue)
    async def handle(number: int):
        await together.wait()
        finished.append(number)

    async with app:
        await app.publish_many(queue, range(50))
        worker = workerkit_run("holding", "--in-process")
        await eventually(lambda: len(worker.notes) == 50)
        worker.kill()
    async with running(app):
        await eventually(lambda: len(finished) == 50)
    assert sorted(finished) == list(range(50))
