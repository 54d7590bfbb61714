"""A handler that only does its job. workerkit.toml decides what its exceptions mean."""

from pathlib import Path

from pydantic import BaseModel

from workerkit import App, Message

app = App(Path(__file__).with_name("workerkit.toml"))


class Order(BaseModel):
    item: str
    card: str = "good"


@app.handler("orders")
async def charge(order: Order, message: Message) -> None:
    if order.card == "stolen":
        raise PermissionError("the bank declined the card")
    if order.card == "slow" and message.attempt == 1:
        raise ConnectionError("the bank did not answer")
    print(f"accepted:     {order.item}, on attempt {message.attempt}")
