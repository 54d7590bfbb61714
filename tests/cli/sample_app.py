"""The app that the tests run. A message says what its handler does, and every run is recorded."""

import asyncio
import json
import logging
import os
import re
import signal
import time
from contextlib import asynccontextmanager
from pathlib import Path

from workerkit import App, Discard, Message

QUEUE = os.environ["TEST_QUEUE"]
ballast = []


def record(event, **details):
    # A file for each process, since not every platform appends atomically.
    with open(f"events-{os.getpid()}.jsonl", "a") as file:
        file.write(json.dumps({"event": event, "pid": os.getpid(), **details}) + "\n")


@asynccontextmanager
async def lifespan(app):
    record("entering")
    while Path("hold-lifespan").exists():
        await asyncio.sleep(0.01)
    try:
        yield
    finally:
        record("left")


app = App(lifespan=lifespan)


@app.on_create
async def created(event):
    record("created", concurrency=app.settings.queue(QUEUE).concurrency)


@app.handler(QUEUE)
async def handle(job: dict, message: Message):
    first = not message.redelivered
    record("started", n=job.get("n"), attempt=message.attempt)
    await asyncio.sleep(job.get("sleep", 0))
    match job.get("do"):
        case "wait":
            while not Path("go").exists():
                await asyncio.sleep(0.01)
        case "die" if first:
            os.kill(os.getpid(), signal.SIGKILL)
        case "block" if first:
            time.sleep(job.get("seconds", 600))
        case "hold the GIL" if first:
            re.fullmatch("(a+)+b", "a" * 80)
        case "grow":
            ballast.append(b"x" * 300 * 2**20)
        case "stop":
            app.stop()
        case "log":
            logging.getLogger("shop").info("%s", job["text"], extra={"tenant": "acme"})
        case "raise":
            raise ValueError(job["text"])
        case "leak":
            raise ConnectionError(f"cannot reach {app.settings.url[0]}")
        case "discard":
            return Discard(job["text"])
    record("finished", n=job.get("n"), attempt=message.attempt)
    return None
