"""Follows a sequence. With FAULTS_HOLD_AT, it never finishes a message of that number."""

import asyncio
import os

from tests.faults.apps import QUEUE, note
from workerkit import App, Message

NO_RECAP = "key07"
app = App()


@app.on_create
async def created(event):
    note("create")


@app.on_recap_request
async def recap(event):
    note("gap", event.key, event.expected, event.received)
    return None if event.key == NO_RECAP else event.received - 1


@app.handler(QUEUE)
async def handle(number: int, message: Message):
    note("run", message.headers["key"], number, message.redelivered)
    if str(number) == os.environ.get("FAULTS_HOLD_AT"):
        await asyncio.Event().wait()
