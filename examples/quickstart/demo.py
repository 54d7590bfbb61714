"""Publishes three orders, runs the worker until each has met its fate, and exits."""

import asyncio
import logging

from shop import Order, app


class OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"workerkit:    {record.getMessage()}"


async def main() -> None:
    orders = app.queue("orders")
    async with app, asyncio.TaskGroup() as tasks:
        await app.publish("orders", Order(item="teapot"), id="teapot")
        await app.publish("orders", Order(item="kettle", card="slow"), id="kettle")
        await app.publish("orders", Order(item="yacht", card="stolen"), id="yacht")

        tasks.create_task(app.run())
        while (stats := await orders.stats()).ready or stats.delayed or stats.held:
            await asyncio.sleep(0.1)
        app.stop()

        async for letter in orders.dead_letters():
            print(f"dead letter:  {letter.body.decode()}, {letter.cause}: {letter.reason}")


if __name__ == "__main__":
    console = logging.StreamHandler()
    console.setFormatter(OneLine())
    logging.basicConfig(handlers=[console])
    asyncio.run(main())
