"""Public usage for mypy and pyright. Both must flag the lines marked `misuse`, and no others."""

from collections.abc import AsyncGenerator, Generator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import assert_type

from workerkit import (
    App,
    DeadLetterEvent,
    GapEvent,
    Handlers,
    Message,
    Outcome,
    Retry,
    Stats,
)
from workerkit.testing import AsyncHarness, Harness, harness


@dataclass
class Order:
    cents: int


class Bank:
    def charge(self, cents: int) -> None: ...


@asynccontextmanager
async def lifespan(_: App[Bank]) -> AsyncGenerator[Bank]:
    yield Bank()


app = App(lifespan=lifespan)
handlers = Handlers()


@app.handler("orders", concurrency=5, timeout="2m")
async def charge(order: Order, *, message: Message | None = None) -> Outcome | None:
    app.state.charge(order.cents)
    app.state.charge("all")  # misuse
    app.state.refund()  # misuse
    return Retry(after="5m")


@handlers.batch_handler("rows", size=10)
def write(rows: list[int]) -> int:
    return len(rows)


@app.on_gap("orders")
def gap(event: GapEvent) -> int:
    return event.expected


@app.on_dead_letter
async def alert(event: DeadLetterEvent) -> None: ...


@app.around
@contextmanager
def scope(message: Message) -> Generator[str]:
    yield message.id


async def usage() -> None:
    assert_type(app, App[Bank])
    assert_type(app.state, Bank)
    assert_type(App().state, None)
    assert_type(await charge(order=Order(1), message=None), Outcome | None)
    assert_type(write(rows=[1]), int)
    assert_type(app.publish_sync("orders", Order(1), delay="1h"), str)
    async with app as entered:
        assert_type(entered.state, Bank)
        assert_type(await app.queue("orders").poll(), list[Message])
        assert_type(await app.queue("orders").stats(), Stats)
    async with harness(app, state=Bank()) as kit:
        assert_type(kit, AsyncHarness)
    with harness(app) as plain:
        assert_type(plain, Harness)


async def misuse() -> None:
    await charge("an order")  # misuse
    await charge(Order(1), None)  # misuse
    await charge()  # misuse
    await write([1])  # misuse
    await app.publish("orders", 1, dealy=5)  # misuse
    app.handler("orders", concurency=5)  # misuse
    app.handler("orders", concurrency="5")  # misuse
    app.handler("orders", size=5)  # misuse
    app.on_gap(alert)  # misuse
    app.around(write)  # misuse
    Retry(after=[5])  # misuse
