"""Publishes three orders, runs the worker until each has met its fate, and exits."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from shop import Order, app

from workerkit import DeadLetterEvent, Message

unfinished = {"teapot": "good", "kettle": "slow", "yacht": "stolen"}


def finish(item: str) -> None:
    unfinished.pop(item, None)
    if not unfinished:
        app.stop()


@app.around
@contextmanager
def after_success(message: Message) -> Iterator[None]:
    yield
    finish(message.id)


@app.on_dead_letter
async def after_death(event: DeadLetterEvent) -> None:
    letter = event.letter
    print(f"dead letter:  {letter.body.decode()}, {letter.cause}: {letter.reason}")
    finish(letter.id)


class OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"workerkit:    {record.getMessage()}"


async def main() -> None:
    async with app:
        for item, card in unfinished.items():
            await app.publish("orders", Order(item=item, card=card), id=item)
        await app.run()


if __name__ == "__main__":
    console = logging.StreamHandler()
    console.setFormatter(OneLine())
    logging.basicConfig(handlers=[console])
    asyncio.run(main())
