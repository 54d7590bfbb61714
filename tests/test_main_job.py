"""One app and one settings file, with only `url` changed, give the same fates on every backend."""

import logging
import sys
import time
from collections import defaultdict
from types import ModuleType

import httpx
import pytest
from pydantic import BaseModel

from tests.support import dead_letters, eventually, running, settled
from workerkit import App, Discard, Message, Outcome, Retry

SETTINGS = """
url = 'URL'
app = "shop.worker:app"

[worker]
shutdown_timeout = "25s"

[queues.orders]
policy = "payments"
concurrency = 100
timeout = "2m"

[policies.default]
max_attempts = 20
backoff = { kind = "exponential", initial = "1s", max = "10m", jitter = 0.2 }

[[policies.payments.rules]]
raises = "httpx.HTTPStatusError"
when = { "response.status_code" = [429, 503] }
outcome = "retry"
delay_from = "response.headers.retry-after"
max_attempts = 50

[[policies.payments.rules]]
raises = ["shop.errors.CardDeclined", "PermissionError"]
outcome = "discard"

[[policies.payments.rules]]
returns = "busy"
outcome = "retry"
backoff = { kind = "fixed", initial = "5s" }
"""


class Order(BaseModel):
    item: str
    total: int = 10


class CardDeclined(Exception):
    pass


class Bank:
    """Answers each item's calls from a script, and then with success."""

    def __init__(self, **scripts):
        self.scripts = scripts
        self.calls = defaultdict(list)
        self.charged = []

    async def charge(self, order):
        self.calls[order.item].append(time.time())
        if script := self.scripts.get(order.item):
            answer = script.pop(0)
            if isinstance(answer, Exception):
                raise answer
            async with httpx.AsyncClient(transport=httpx.MockTransport(lambda _: answer)) as client:
                (await client.post("http://bank.invalid/charges")).raise_for_status()
        self.charged.append(order.item)


def answer(status, retry_after):
    return httpx.Response(status, headers={"Retry-After": retry_after})


@pytest.fixture
def settings_file(broker, queue, tmp_path, monkeypatch):
    """In the working directory, with a queue that is the test's own."""
    text = SETTINGS.replace("orders", queue).replace("URL", broker.url)
    (tmp_path / "workerkit.toml").write_text(text, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    shop, errors = ModuleType("shop"), ModuleType("shop.errors")
    shop.errors, errors.CardDeclined = errors, CardDeclined
    for module in (shop, errors):
        monkeypatch.setitem(sys.modules, module.__name__, module)


async def test_each_order_meets_its_fate(settings_file, broker, queue, caplog):
    caplog.set_level(logging.INFO, "workerkit")
    bank = Bank(
        throttled=[answer(429, "2")],
        stubborn=[answer(503, "0") for _ in range(21)],  # more than `default` would allow
        flaky=[answer(500, "600")],  # not a status of the rule's, so its header means nothing
        declined=[CardDeclined("no funds")],
        frozen=[PermissionError("frozen card")],
    )
    stock_checks = []

    async def in_stock(order):
        stock_checks.append(order.item)
        return order.item != "rare"

    app = App()

    @app.handler(queue, policy="payments", concurrency=50)
    async def charge(order: Order, message: Message) -> Outcome | None:
        if order.total < 0:
            return Discard("negative total")
        if not await in_stock(order):
            return Retry(after=300, failed=False)
        await bank.charge(order)
        return None

    assert app.settings.queue(queue).concurrency == 100
    async with running(app):
        for item in ("rare", "plain", *bank.scripts):
            await app.publish(queue, Order(item=item), id=item)
        await app.publish(queue, Order(item="refund", total=-1), id="refund")
        await app.publish(queue, b"{half", id="garbled")
        await eventually(lambda: len(bank.charged) == 4)
        letters = await dead_letters(app, queue, 4)
        await settled(app, queue)
        stats = await app.queue(queue).stats()

    repeated = {item: len(times) for item, times in bank.calls.items() if len(times) > 1}
    assert repeated == {"throttled": 2, "stubborn": 22, "flaky": 2}
    assert sorted(bank.charged) == ["flaky", "plain", "stubborn", "throttled"]
    for item, delay in {"throttled": 2, "flaky": 1}.items():
        assert bank.calls[item][1] - bank.calls[item][0] >= delay
    assert "'throttled', attempt 1, comes back in 2s;" in caplog.text

    assert {letter.id: (letter.cause, letter.attempts) for letter in letters} == {
        "declined": ("discarded", 1),
        "frozen": ("discarded", 1),
        "refund": ("discarded", 1),
        "garbled": ("undecodable", 0),  # it reached no handler
    }
    by_id = {letter.id: letter for letter in letters}
    assert by_id["refund"].reason == "negative total" and "no funds" in by_id["declined"].reason
    assert by_id["garbled"].body == b"{half"

    assert stock_checks.count("rare") == 1
    assert "'rare', attempt 1, comes back in 5m" in caplog.text
    # RabbitMQ cannot count one queue's delayed messages.
    assert (stats.ready, stats.delayed) == (0, None if broker.name == "rabbitmq" else 1)
