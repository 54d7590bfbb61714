"""Seeded storms of pauses, cancellations, restarts and outcomes. Each message must end once."""

import asyncio
import logging
import random
import time
from collections import Counter, defaultdict

import anyio
import pytest

from tests.support import assert_empty, dead_letters, running
from workerkit import Discard, Message, Requeue, Retry

COUNT, KEYS, MAX_ATTEMPTS = 120, 8, 3
SHAPES = {
    "single": {},
    "breaker": {"breaker": {"failures": 3, "cooldown": "10ms"}},
    "sequence": {"sequence": {"header": "seq", "key": "key"}},
}
SHAPES["both"] = SHAPES["breaker"] | SHAPES["sequence"]


class Storm:
    """A message fails a set number of times, and then is accepted or discarded."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.failures = [self.random.choice([0, 0, 0, 1, 2, MAX_ATTEMPTS]) for _ in range(COUNT)]
        self.discarded = {n for n in range(COUNT) if self.random.random() < 0.1}
        self.running, self.overlaps = set(), []
        self.last_words = defaultdict(list)  # the deliveries on which a message should have ended
        self.cancelled = set()
        self.started = []

    def dies(self, number):
        return self.failures[number] == MAX_ATTEMPTS or number in self.discarded

    def enter(self, messages):
        numbers = [int(message.body) for message in messages]
        self.overlaps += self.running.intersection(numbers)
        self.running.update(numbers)
        self.started += numbers
        return numbers

    def result(self, message):
        number = int(message.body)
        if self.random.random() < 0.1:
            return self.random.choice([Requeue(), Retry(0.005, failed=False)])
        if message.attempt <= self.failures[number]:
            if message.attempt == MAX_ATTEMPTS:
                self.last_words[number].append(message)
            return self.random.choice([ValueError(), Retry(0), Requeue(failed=True)])
        self.last_words[number].append(message)
        return Discard() if number in self.discarded else None

    def plain(self, messages: list[Message]):
        numbers = self.enter(messages)
        time.sleep(self.random.choice([0, 0.003]))
        self.running.difference_update(numbers)
        return [self.result(message) for message in messages]

    async def asynchronous(self, messages: list[Message]):
        numbers = self.enter(messages)
        try:
            if self.random.random() < 0.5:
                with anyio.move_on_after(0.001):
                    await anyio.sleep_forever()
                async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
                    tasks.create_task(asyncio.sleep(0.002))
        finally:
            self.running.difference_update(numbers)
        return [self.result(message) for message in messages]

    def endings(self, number):
        return sum(message not in self.cancelled for message in self.last_words[number])

    async def blow(self, subscription):
        for _ in range(40):
            await asyncio.sleep(self.random.choice([0, 0.002, 0.01]))
            roll = self.random.random()
            if roll < 0.15:
                subscription.pause()
            elif roll < 0.8:
                subscription.resume()
            else:
                for delivery in subscription.deliveries()[:2]:
                    self.cancelled.update(delivery.messages)
                    delivery.cancel()


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
async def test_every_message_ends_exactly_once(app, queue, caplog, shape, plain):
    caplog.set_level(logging.CRITICAL, "workerkit")
    storm, settings = Storm(f"{shape} {plain}"), SHAPES[shape]
    handle = storm.plain if plain else storm.asynchronous
    size = 1 if shape == "single" else 3
    app.batch_handler(queue, size=size, wait="2ms", concurrency=4, **settings)(handle)
    async with app:
        for n in range(COUNT):
            await app.publish(queue, n, headers={"key": n % KEYS, "seq": n // KEYS})
        deadline = time.monotonic() + 60
        while unfinished := [n for n in range(COUNT) if not storm.endings(n)]:
            assert time.monotonic() < deadline, f"stranded: {unfinished}"
            async with running(app):
                await storm.blow(app.subscription(queue))
            assert app.subscription(queue).unsettled == 0
        dead = [n for n in range(COUNT) if storm.dies(n)]
        letters = await dead_letters(app, queue, len(dead))
    assert Counter(map(storm.endings, range(COUNT))) == {1: COUNT}
    assert not storm.overlaps
    assert {int(letter.body): letter.attempts for letter in letters} == {
        n: min(storm.failures[n] + 1, MAX_ATTEMPTS) for n in dead
    }
    if "sequence" in settings:
        for key in range(KEYS):
            started = [n for n in storm.started if n % KEYS == key]
            assert started == sorted(started)
    else:
        async with app:
            await assert_empty(app, queue, len(dead))
