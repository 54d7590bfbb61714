"""FastStream, on a Redis stream with a group or on a quorum queue.

Its dependency injection is off, and the decoder validates the body in one step.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from faststream import AckPolicy

from benchmarks.workload import PREFETCH, QUEUE, Job, Order, Payload, Publisher, handler


def build(job: Job) -> Any:
    if job.broker == "redis":
        from faststream.redis import RedisBroker

        return RedisBroker(job.url, logger=None, apply_types=False, max_connections=PREFETCH)
    from faststream.rabbit import Channel, RabbitBroker

    channel = Channel(prefetch_count=PREFETCH, publisher_confirms=job.confirm)
    return RabbitBroker(job.url, logger=None, apply_types=False, default_channel=channel)


def quorum_queue() -> Any:
    from faststream.rabbit import QueueType, RabbitQueue

    return RabbitQueue(QUEUE, queue_type=QueueType.QUORUM, durable=True)


async def decode(message: Any) -> Order:
    return Order.model_validate_json(message.body)


async def work(job: Job) -> None:
    broker = build(job)
    options = {"decoder": decode, "no_reply": True, "ack_policy": AckPolicy.NACK_ON_ERROR}
    if job.broker == "redis":
        from faststream.redis import StreamSub

        await (await broker.connect()).xgroup_create(QUEUE, "group", id="0", mkstream=True)
        stream = StreamSub(QUEUE, group="group", consumer="worker", max_records=PREFETCH)
        workers = job.concurrency or 20
        subscriber = broker.subscriber(stream=stream, max_workers=workers, **options)
    else:
        # Here the prefetch count is the only limit on handlers running at once.
        from faststream.rabbit import Channel

        channel = Channel(prefetch_count=job.concurrency or PREFETCH)
        subscriber = broker.subscriber(quorum_queue(), channel=channel, **options)
    subscriber(handler(job))
    await broker.start()
    await asyncio.Event().wait()


@asynccontextmanager
async def publisher(job: Job) -> AsyncIterator[Publisher]:
    broker = build(job)
    client = await broker.connect()

    async def pipelined(orders: Sequence[Payload]) -> None:
        async with client.pipeline(transaction=False) as pipeline:
            for order in orders:
                await broker.publish(order, stream=QUEUE, pipeline=pipeline)
            await pipeline.execute()

    if job.broker == "redis":
        yield Publisher(lambda order: broker.publish(order, stream=QUEUE), pipelined)
    else:
        await broker.declare_queue(quorum_queue())
        yield Publisher.overlapping(lambda order: broker.publish(order, QUEUE, persist=True), 500)
