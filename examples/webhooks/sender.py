"""Posts each event to WEBHOOK_URL. What the receiver's refusals mean is in workerkit.toml."""

import os
from typing import Any

import httpx

from workerkit import App, Message

URL = os.environ.get("WEBHOOK_URL", "http://127.0.0.1:8099")

app = App(lifespan=lambda _: httpx.AsyncClient())


@app.handler("webhooks")
async def deliver(event: dict[str, Any], message: Message) -> None:
    response = await app.state.post(URL, json=event, headers={"Idempotency-Key": message.id})
    response.raise_for_status()
