"""Huey on SQLite, in WAL mode, syncing each commit.

It removes a task before running it and has no way to do otherwise, so it does less than the rest.
"""

from collections.abc import Callable

from huey import SqliteHuey
from huey.api import TaskWrapper

from benchmarks.workload import QUEUE, Job, Payload, validating_handler


def build(job: Job, handle: Callable[[Payload], None]) -> TaskWrapper:
    path = job.url.removeprefix("sqlite:///")
    huey = SqliteHuey(QUEUE, filename=path, results=False, fsync=job.confirm)

    @huey.task()
    def task(order: Payload) -> None:
        handle(order)

    return task


def work(job: Job) -> None:
    huey = build(job, validating_handler(job, plain=True)).huey
    consumer = huey.create_consumer(
        workers=job.concurrency or 1, periodic=False, initial_delay=0.001, max_delay=0.01
    )
    consumer.run()


def blocking_publisher(job: Job) -> Callable[[Payload], object]:
    return build(job, lambda order: None)
