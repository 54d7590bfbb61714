"""Other producers and other subscribers, as an app sees them."""

import json
import subprocess

import pytest

from tests.brokers import program
from tests.support import dead_letters, eventually, make_app, running, take
from workerkit import Cause, Discard, ErrorKind, Message, Retry


@pytest.fixture
def app_with(server, queue, tmp_path_factory):
    def build(redis=""):
        toml = f"[queues.{queue}.redis]\n{redis}"
        return make_app(server.url, tmp_path_factory.mktemp("app"), toml)

    return build


async def test_entries_from_redis_cli_are_handled_or_kept_byte_for_byte(app_with, server, queue):
    def xadd(body):
        command = ["-p", str(server.port), "-x", "XADD", queue, "*", "shop", "north", "body"]
        done = subprocess.run([program("redis-cli"), *command], input=body, capture_output=True)
        return done.stdout.decode().strip()

    app, seen = app_with(), []

    @app.handler(queue)
    async def handle(order: dict, message: Message):
        seen.append((order, message.id, dict(message.headers)))

    broken_id, good_id = xadd(b"\xff\x00 not JSON"), xadd(b'{"total": 3}')
    async with running(app):
        [letter] = await dead_letters(app, queue, 1)
        await eventually(lambda: seen)
    assert seen == [({"total": 3}, good_id, {"shop": "north"})]
    assert (letter.id, letter.body) == (broken_id, b"\xff\x00 not JSON")
    assert (letter.cause, letter.headers) == (Cause.UNDECODABLE, {"shop": "north"})


async def test_without_a_body_field_the_fields_are_the_payload(app_with, cli, queue):
    cli.xadd(queue, {"total": "3", "город": "Київ"})
    cli.xadd(queue, {"raw": b"\xff"})
    async with app_with() as app:
        text, binary = await take(app, queue, 2)
    assert (json.loads(text.body), text.headers) == ({"total": "3", "город": "Київ"}, {})
    assert json.loads(binary.body)["raw"].encode(errors="surrogateescape") == b"\xff"


async def test_the_body_field_can_have_another_name(app_with, cli, queue):
    cli.xadd(queue, {"body": b"\xff", "data": "theirs"})
    async with app_with('body_field = "data"') as app:
        await app.publish(queue, b"ours")
        theirs, ours = await take(app, queue, 2)
    assert (theirs.body, theirs.headers) == (b"theirs", {"body": b"\xff"})
    assert ours.body == cli.xrange(queue)[1][1][b"data"] == b"ours"


@pytest.mark.parametrize(
    "label",
    [
        b"",
        b"1\n",
        b"2\n\nid",
        b"1\n{\nid",
        b"1\n[]\nid",
        b'1\n{"h":{"a":[]}}\nid',
        b'1\n{"h":{"a":{}}}\nid',
        b'1\n{"t":5}\nid',
        b"1\n\n\xff",
        pytest.param(b"1\n" + b"[" * 100_000 + b"\nid", id="deep"),
    ],
)
async def test_a_field_that_imitates_ours_is_only_a_header(app_with, cli, queue, label):
    id = cli.xadd(queue, {"body": "a", "x-workerkit": label}).decode()
    async with app_with() as app:
        [first] = await app.queue(queue).poll()
        await first.settle(Retry(after=0))
        [second] = await take(app, queue, 1)
    for attempt, message in enumerate([first, second], start=1):
        assert (message.id, message.body, message.attempt) == (id, b"a", attempt)
        assert message.headers["x-workerkit"] in (label, label.decode(errors="replace"))


async def test_groups_never_see_each_others_retries_or_redrives(app_with, queue):
    async with app_with('group = "billing"') as billing, app_with('group = "audit"') as audit:
        assert await billing.queue(queue).poll() == await audit.queue(queue).poll() == []
        await billing.publish(queue, "now")
        await billing.publish(queue, "later", delay=0.05)

        for outcome in (Retry(after=0), Discard()):
            for _ in range(2):
                [message] = await billing.queue(queue).poll(timeout=30)
                await message.settle(outcome)
        await billing.queue(queue).redrive()

        seen = await take(audit, queue, 2)
        assert [(message.body, message.redelivered) for message in seen] == [
            (b"now", False),
            (b"later", False),
        ]
        assert await audit.queue(queue).poll(timeout=0.1) == []
        await dead_letters(audit, queue, 0)
        again = await take(billing, queue, 2)
        assert sorted(message.body for message in again) == [b"later", b"now"]


async def test_start_new_skips_the_backlog(app_with, queue):
    async with app_with('start = "new"') as app:
        await app.publish(queue, "old")
        assert await app.queue(queue).poll() == []
        await app.publish(queue, "new")
        assert [message.body for message in await app.queue(queue).poll(10)] == [b"new"]


async def test_a_worker_reports_a_deleted_stream_and_resumes(app_with, cli, queue):
    app, seen, errors = app_with(), [], []
    app.on_error(lambda event: errors.append(event.kind))

    @app.handler(queue)
    async def handle(body: str):
        seen.append(body)

    async with running(app):
        cli.delete(queue)
        cli.xadd(queue, {"body": "after"})
        await eventually(lambda: seen and errors)
    assert (seen, set(errors)) == (["after"], {ErrorKind.NOT_FOUND})
