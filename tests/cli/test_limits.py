"""Input past a limit is refused in little memory, and odd input within the limits is kept whole."""

import base64
import subprocess
import sys

import pytest

from tests.cli.conftest import COMMAND
from tests.support import dead_letters, make_app, running, take
from workerkit import Discard, Message, Retry

MIB = 2**20
CAPPED = ["sh", "-c", 'ulimit -d 300000 && exec "$@"', "sh"]  # in KiB
capped_only = pytest.mark.skipif(sys.platform != "linux", reason="needs a memory cap that holds")


def refusal(project, *arguments):
    done = subprocess.run(
        [*CAPPED, *COMMAND, *arguments],
        cwd=project.folder,
        env=project.environment,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )
    assert done.returncode in (1, 2) and len(done.stderr) < 1000, done.stderr[-2000:]
    return done.stderr


@capped_only
def test_an_endless_file_is_refused(project):
    assert "1 MiB at most" in refusal(project, "check", "--config", "/dev/zero")
    error = refusal(project, "send", project.queue, "--file", "/dev/zero")
    assert "line 1 is longer than `max_message_size`" in error


@capped_only
@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ("a = " + "[" * 400_000, "nested too deep"),
        ("a." * 400_000 + "a = 1", "nested too deep"),
        ("a" * 900_000 + " = 1", "unknown"),
        (f"[queues.{'q' * 900_000}]", "200 bytes at most"),
        (f"[queues.q]\ntimeout = '{'1' * 900_000}x'", "expected a duration"),
        (f"[queues.q]\npolicy = '{'p' * 900_000}'", "unknown policy"),
    ],
    ids=["lists", "dots", "key", "queue", "duration", "policy"],
)
def test_outsized_settings_are_refused(project, toml, words):
    project.configure(toml)
    assert words in refusal(project, "check")


BODIES = {
    "empty": b"",
    "huge": bytes(range(256)) * (15 * MIB // 256),
    "nested": b"[" * 100_000 + b"]" * 100_000,
    "not UTF-8": b"\xff\xfe\x00\xed\xa0\x80",
    "'\"\\\x00\x1b[2J😀": b"\x00",
}
HEADERS = {
    "": "",
    "body": b"\xff\x00",
    "\x00\n😀": "\x1b[2J\x00",
    "n" * 255: -(2**63),
    "infinite": float("inf"),
    "none": None,
    "long": "é" * 30_000,
}


async def test_odd_messages_come_through_retry_dead_letter_and_redrive(any_project):
    project, queue = any_project, f"{any_project.queue} é😀'\"{{x}}*%/#"
    app, notes = make_app(project.url), {"note": "\x00😀" + "x" * 30_000}

    @app.handler(queue)
    async def handle(body: bytes, message: Message):
        return Retry(0.01, annotations=notes) if message.attempt == 1 else Discard("\x00\ud800")

    async with running(app):
        for name, body in BODIES.items():
            await app.publish(queue, body, id=name, headers=HEADERS)
        letters = await dead_letters(app, queue, len(BODIES))
    assert all(letter.annotations["note"] == notes["note"] for letter in letters)

    for command in "list", "summary", "show":
        text = project.cli("dead", command, queue).stdout
        assert "discarded" in text and not {"\x00", "\x1b"} & set(text)
    listed = {
        record["id"]: base64.b64decode(record.get("body_base64", "")) or record["body"].encode()
        for record in project.json("dead", "list", queue)
    }
    assert [name for name, body in BODIES.items() if listed[name] != body] == []
    project.cli("dead", "redrive", queue, "--yes")
    async with app:
        messages = await take(app, queue, len(BODIES))
    assert {m.id for m in messages if m.body == BODIES[m.id]} == set(BODIES)
    assert all(message.headers == HEADERS for message in messages)
