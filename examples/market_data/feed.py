"""Follows prices through a feed that drops ticks, and recovers from each gap by snapshot."""

import asyncio
from collections import Counter

from pydantic import BaseModel

from workerkit import App, GapEvent, QualityEvent

app = App(url="memory://")
prices: Counter[str] = Counter()


class Tick(BaseModel):
    symbol: str
    change: int


class Exchange:
    """Stands in for the other end. It knows the true prices, and loses every seventh tick."""

    def __init__(self) -> None:
        self.prices: Counter[str] = Counter()
        self.numbers: Counter[str] = Counter()

    async def trade(self, symbol: str, change: int) -> None:
        self.prices[symbol] += change
        self.numbers[symbol] += 1
        if self.numbers[symbol] % 7:
            headers = {"symbol": symbol, "seq": str(self.numbers[symbol])}
            await app.publish("ticks", Tick(symbol=symbol, change=change), headers=headers)

    async def snapshot(self, symbol: str) -> tuple[int, int]:
        return self.prices[symbol], self.numbers[symbol]


exchange = Exchange()


@app.handler("ticks", sequence={"header": "seq", "key": "symbol"})
async def apply(tick: Tick) -> None:
    prices[tick.symbol] += tick.change


@app.on_recap_request
async def recover(gap: GapEvent) -> int:
    """Returns the last number that the snapshot covers; the ticks after it then run in order."""
    symbol = str(gap.key)
    prices[symbol], number = await exchange.snapshot(symbol)
    return number


@app.on_quality
async def show(event: QualityEvent) -> None:
    print(f"{event.key} is {event.quality}: {event.detail or event.cause}")


async def main() -> None:
    async with app, asyncio.TaskGroup() as tasks:
        tasks.create_task(app.run())
        for step in range(1, 21):
            await exchange.trade("ACME", step)
            await exchange.trade("GLOBEX", 2 * step)
            while (stats := await app.queue("ticks").stats()).ready or stats.held:
                await asyncio.sleep(0.01)
        app.stop()
    for symbol, price in exchange.prices.items():
        print(f"{symbol}: {prices[symbol]} here, {price} at the exchange")


if __name__ == "__main__":
    asyncio.run(main())
