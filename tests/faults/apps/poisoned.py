"""One message ends the process. FAULTS_HANDLER chooses the kind of handler."""

import asyncio
import os
import time

from tests.faults.apps import QUEUE, note
from workerkit import App

POISON = 500
app = App()


def _work(number):
    note(number)
    if number == POISON:
        os._exit(1)


async def async_handler(number: int):
    await asyncio.sleep(0.002)
    _work(number)


def plain_handler(number: int):
    time.sleep(0.002)
    _work(number)


async def batch_handler(numbers: list[int]):
    await asyncio.sleep(0.002)
    for number in numbers:
        _work(number)


match os.environ.get("FAULTS_HANDLER"):
    case "async":
        app.handler(QUEUE)(async_handler)
    case "plain":
        app.handler(QUEUE)(plain_handler)
    case "batch":
        app.batch_handler(QUEUE, size=20)(batch_handler)
