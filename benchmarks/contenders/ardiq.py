"""ArdiQ, with results dropped."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ardiq import Ardiq

from benchmarks.workload import PREFETCH, QUEUE, RETRY_DELAY, Job, Publisher, validating_handler


def build(job: Job) -> Ardiq:
    return Ardiq(
        job.url,
        QUEUE,
        concurrency=job.concurrency or 500,
        prefetch=PREFETCH,
        result_ttl_ms=0,
        # It looks for due retries only between reads.
        poll_block_ms=20 if job.fails_once else 500,
    )


async def work(job: Job) -> None:
    app = build(job)
    handle = validating_handler(job, plain=job.plain)
    app.task(name="handle", backoff_ms=int(RETRY_DELAY * 1000))(handle)
    await app.run()


@asynccontextmanager
async def publisher(job: Job) -> AsyncIterator[Publisher]:
    app = build(job)
    task = app.ref("handle")
    yield Publisher(task.enqueue, lambda orders: app.enqueue_many(map(task.prepare, orders)))
