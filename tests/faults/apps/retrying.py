"""Handles a few thousand messages a second. One in five first fails, or asks to come back."""

import asyncio

from tests.faults.apps import QUEUE, note
from workerkit import App, Message, Retry, Subscription

app = App()


@app.handler(QUEUE, concurrency=100)
async def handle(number: int, message: Message, subscription: Subscription):
    await asyncio.sleep(0.02)
    if message.attempt == 1 and number % 10 == 0:
        raise RuntimeError("once")
    if message.attempt == 1 and number % 10 == 1:
        return Retry(after=0.2)
    note(number, message.attempt, subscription.unsettled)
    return None
