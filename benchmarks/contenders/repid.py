"""Repid, reading in large batches, with no per-message timeout or keep-alive task."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from repid import FullPayload, Repid, Router, catch_all_routing_strategy

from benchmarks.workload import PREFETCH, QUEUE, Job, Order, Publisher, handler


@asynccontextmanager
async def connected(job: Job) -> AsyncIterator[Repid]:
    server: Any
    if job.broker == "redis":
        from repid.connections.redis import RedisServer

        server = RedisServer(job.url, batch_size=PREFETCH)
    else:
        from repid.connections.amqp import AmqpServer

        server = AmqpServer(job.url)
    app = Repid()
    app.servers.register_server("default", server, is_default=True)
    async with server.connection():
        yield app


async def work(job: Job) -> None:
    handle = handler(job)
    handle.__annotations__["order"] = Annotated[Order, FullPayload()]
    router = Router()
    router.actor(
        channel=QUEUE, routing_strategy=catch_all_routing_strategy, timeout=0, keep_alive=False
    )(handle)
    # On Redis every task takes a connection, so few are faster. On RabbitMQ this is the prefetch.
    tasks = 20 if job.broker == "redis" else 500
    async with connected(job) as app:
        app.include_router(router)
        await app.run_worker(tasks_limit=job.concurrency or tasks)


@asynccontextmanager
async def publisher(job: Job) -> AsyncIterator[Publisher]:
    async with connected(job) as app:
        yield Publisher.overlapping(
            lambda order: app.send_message_json(channel=QUEUE, payload=order), 50
        )
