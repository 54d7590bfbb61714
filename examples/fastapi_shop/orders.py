"""Handlers that need no app, and so can be imported by it."""

from pydantic import BaseModel

from workerkit import Handlers

handlers = Handlers()


class Order(BaseModel):
    item: str
    quantity: int = 1


@handlers.handler("orders")
async def ship(order: Order) -> None:
    print(f"shipping {order.quantity} of {order.item!r}", flush=True)
