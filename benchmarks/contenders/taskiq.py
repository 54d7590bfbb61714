"""Taskiq, on a Redis stream or a quorum queue, acknowledging once the task has run."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from taskiq import AsyncBroker, SmartRetryMiddleware
from taskiq.acks import AcknowledgeType
from taskiq.kicker import AsyncKicker
from taskiq.receiver import Receiver

from benchmarks.workload import PREFETCH, QUEUE, RETRY_DELAY, Job, Publisher, validating_handler


def build(job: Job) -> AsyncBroker:
    if job.broker == "redis":
        from taskiq_redis import RedisStreamBroker

        return RedisStreamBroker(job.url, QUEUE, consumer_id="0", xread_count=PREFETCH)
    from taskiq_aio_pika import AioPikaBroker, Queue

    return AioPikaBroker(
        job.url,
        qos=PREFETCH,
        task_queues=[Queue(name=QUEUE)],
        dead_letter_queue=Queue(name=f"{QUEUE}.dead"),
        delay_queue=Queue(name=f"{QUEUE}.delay") if job.fails_once else None,
    )


def width(job: Job) -> int:
    """On Redis every call under way takes a connection, so few are faster."""
    return 50 if job.broker == "redis" else 500


async def work(job: Job) -> None:
    broker = build(job)
    broker.is_worker_process = True
    if job.fails_once:
        retry = SmartRetryMiddleware(default_retry_label=True, default_delay=RETRY_DELAY)
        broker.add_middlewares(retry)
    broker.register_task(validating_handler(job, plain=job.plain), "handle")
    concurrency = job.concurrency or width(job)
    receiver = Receiver(
        broker,
        ThreadPoolExecutor(),
        validate_params=False,
        max_async_tasks=concurrency,
        max_prefetch=PREFETCH - concurrency,
        ack_type=AcknowledgeType.WHEN_SAVED,
    )
    await receiver.listen(asyncio.Event())


@asynccontextmanager
async def publisher(job: Job) -> AsyncIterator[Publisher]:
    broker = build(job)
    await broker.startup()
    yield Publisher.overlapping(
        lambda order: AsyncKicker("handle", broker, {}).kiq(order), width(job)
    )
