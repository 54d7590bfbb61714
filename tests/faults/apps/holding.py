"""Starts messages and finishes none."""

import asyncio

from tests.faults.apps import QUEUE, note
from workerkit import App

app = App()


@app.handler(QUEUE)
async def handle(number: int):
    note(number)
    await asyncio.Event().wait()
