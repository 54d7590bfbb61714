import asyncio

from tests.support import dead_letters, eventually, running
from workerkit import Discard


async def test_create_comes_first_and_destroy_last(app, queue):
    steps = []

    @app.on_create
    async def created(event):
        await asyncio.sleep(0.1)
        steps.append(("create", event.subscription.queue))

    @app.handler(queue)
    async def handle(payload):
        app.stop()
        steps.append("message")
        return Discard()

    @app.on_dead_letter(queue)
    async def buried(event):
        await asyncio.sleep(0.1)
        steps.append("dead letter")

    @app.on_destroy
    def destroyed(event):
        steps.append(("destroy", event.subscription.unsettled))

    async with app:
        await app.publish(queue, 1)
    await app.run()
    assert steps == [("create", queue), "message", "dead letter", ("destroy", 0)]


async def test_a_dead_letter_hook_gets_the_live_error_and_cannot_change_the_outcome(
    app, queue, caplog
):
    error, events = KeyError("gone"), []
    app.handler(queue)(lambda payload: error)
    app.handler(f"{queue}-other")(print)
    app.on_dead_letter(f"{queue}-other")(lambda event: events.append("the wrong queue's hook"))

    @app.on_dead_letter
    async def broken(event):
        raise asyncio.CancelledError

    app.on_dead_letter(events.append)
    async with running(app):
        await app.publish(queue, 1)
        [letter] = await dead_letters(app, queue, 1)
        [event] = await eventually(lambda: events)
    assert event.error is error
    assert (event.letter.id, event.letter.cause) == (letter.id, "exhausted")
    assert "the on_dead_letter hook" in caplog.text


async def test_a_hook_can_pause_before_the_first_message_and_stop_the_app(app, queue):
    seen = []
    app.handler(queue)(seen.append)

    @app.on_create
    def created(event):
        event.subscription.pause()

    async with app:
        await app.publish(queue, 1)
    async with running(app):
        await asyncio.sleep(0.2)
        assert app.subscription(queue).paused
    app.on_create(lambda event: app.stop())
    await app.run()
    assert seen == []
