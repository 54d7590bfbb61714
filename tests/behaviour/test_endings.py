"""Runs that end in unusual ways leave nothing running and nothing stranded."""

import asyncio
import gc
import signal
import subprocess
import sys
import weakref
from contextlib import asynccontextmanager, suppress

import pytest

from tests.support import assert_empty, eventually, running, take
from workerkit import App, WorkerkitError

STOPPED_BY_A_SIGNAL = """
import asyncio, signal, threading
from workerkit import App

app = App(url="memory://")
app.handler("idle")(print)
signal.signal(signal.SIGTERM, lambda *_: app.stop())
target = threading.get_ident(), signal.SIGTERM
app.on_create(lambda event: threading.Timer(0.3, signal.pthread_kill, target).start())
asyncio.run(app.run())
"""


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_stop_from_a_signal_handler_wakes_an_idle_worker():
    subprocess.run([sys.executable, "-c", STOPPED_BY_A_SIGNAL], check=True, timeout=30)


async def test_a_crash_in_the_lifespans_own_task_drains(new_app, queue):
    steps, started = [], asyncio.Event()

    async def crash():
        await started.wait()
        raise KeyError("background")

    @asynccontextmanager
    async def lifespan(app):
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(crash())
                yield
        finally:
            steps.append("lifespan")

    app = new_app(lifespan=lifespan)
    app.on_destroy(lambda event: steps.append("destroy"))

    @app.handler(queue)
    async def handle(payload):
        started.set()
        await asyncio.sleep(0.1)
        steps.append("handled")

    async with app:
        await app.publish(queue, 1)
        with pytest.raises(ExceptionGroup) as raised:
            await app.run()
        assert raised.group_contains(KeyError)
        assert steps == ["handled", "destroy", "lifespan"]
        await assert_empty(app, queue)


async def test_a_second_cancellation_ends_the_handlers_and_hands_back_their_messages(app, queue):
    steps = []
    app.on_destroy(lambda event: steps.append("destroy"))

    @app.handler(queue, visibility="10m")
    async def handle(payload):
        steps.append("started")
        try:
            await asyncio.Event().wait()
        finally:
            steps.append("stopped")

    async with app:
        await app.publish(queue, 1)
        run = asyncio.create_task(app.run())
        await eventually(lambda: steps)
        run.cancel()
        await asyncio.sleep(0.05)
        run.cancel()
        await asyncio.wait([run], timeout=20)  # less than `shutdown_timeout`
        assert steps == ["started", "stopped", "destroy"]
        [message] = await take(app, queue, 1)
    assert message.attempt == 1


async def test_a_handler_that_swallows_its_cancellation_does_not_outlive_the_run(new_app, queue):
    app, steps = new_app('[worker]\nshutdown_timeout = "10ms"'), []
    app.on_destroy(lambda event: steps.append("destroy"))

    @app.handler(queue)
    async def handle(payload):
        steps.append("started")
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        try:
            await asyncio.Event().wait()
        finally:
            steps.append("stopped")

    async with running(app):
        await app.publish(queue, 1)
        await eventually(lambda: steps)
    assert steps == ["started", "stopped", "destroy"]


async def test_of_two_runs_started_together_one_is_refused(local_app, queue):
    local_app.handler(queue)(print)
    runs = [asyncio.create_task(local_app.run()) for _ in range(2)]
    done, [left] = await asyncio.wait(runs, timeout=30, return_when=asyncio.FIRST_COMPLETED)
    with pytest.raises(WorkerkitError, match="running already"):
        done.pop().result()
    local_app.stop()
    await left


async def test_runs_in_a_row_leave_no_tasks_or_workers_behind(app, queue):
    app.handler(queue)(lambda payload: app.stop())
    async with app:
        workers = []
        for number in range(3):
            await app.publish(queue, number)
            workers.append(weakref.ref(app.worker()))
            await workers[-1]().run()
        await eventually(lambda: gc.collect() >= 0 and not (workers[0]() or workers[1]()), 10)
        await assert_empty(app, queue)
    await eventually(lambda: not any("workerkit" in t.get_name() for t in asyncio.all_tasks()))


async def test_an_error_in_the_lifespan_comes_out_as_itself(memory_url, queue):
    @asynccontextmanager
    async def lifespan(app):
        raise TimeoutError("the database")
        yield

    app = App(url=memory_url, lifespan=lifespan)
    app.handler(queue)(print)
    for _ in range(2):
        with pytest.raises(TimeoutError, match="the database"):
            await app.run()


async def test_a_poll_that_still_waits_when_the_app_closes_is_told(app, queue):
    async with app:
        assert await app.queue(queue).poll() == []
        waiting = asyncio.create_task(app.queue(queue).poll(timeout=None))
        await asyncio.sleep(0.05)
    with pytest.raises(WorkerkitError, match="async with app"):
        await asyncio.wait_for(waiting, 10)
