import asyncio
from collections import defaultdict

import pytest

from tests.support import dead_letters, eventually, running, settled
from workerkit import Discard, Message, Quality

SEQUENCE = {"header": "seq", "key": "symbol", "recap_timeout": "10m"}


class Feed:
    """A handler and all the sequence hooks, writing down what they see."""

    def __init__(self, app, queue, act=lambda message: None, **settings):
        self.app, self.queue = app, queue
        self.log = defaultdict(list)
        self.snapshot = None

        @app.handler(queue, **{"sequence": SEQUENCE} | settings)
        async def handle(message: Message):
            self.log[message.headers["symbol"]].append(int(message.headers["seq"]))
            await asyncio.sleep(0)
            return act(message)

        @app.on_gap
        async def gap(event):
            await asyncio.sleep(0.01)
            self.log[event.key].append(("gap", event.expected, event.received))

        @app.on_recap_request(queue)
        def recap(event):
            self.log[event.key].append("recap?")
            return self.snapshot

        @app.on_quality
        async def quality(event):
            self.log[event.key].append((event.quality, event.cause))

    async def send(self, symbol, *numbers, **headers):
        for number in numbers:
            await self.app.publish(
                self.queue, number, headers={"symbol": symbol, "seq": number, **headers}
            )

    async def expect(self, symbol, *entries):
        await eventually(lambda: len(self.log[symbol]) >= len(entries))
        assert self.log[symbol] == list(entries)


GAP = (("gap", 2, 4), "recap?", (Quality.STALE, "gap"))


async def test_a_gap_holds_its_key_alone_until_the_missing_numbers_come(app, queue):
    feed = Feed(app, queue)
    async with running(app):
        await feed.send("a", 1, 4, 5)
        await feed.send("b", 7, 8)
        await feed.expect("b", 7, 8)
        await feed.expect("a", 1, *GAP)
        assert app.subscription(queue).quality == Quality.STALE
        await feed.send("a", 3, 2)
        await feed.expect("a", 1, *GAP, 2, 3, (Quality.OK, "filled"), 4, 5)
        assert app.subscription(queue).quality == Quality.OK


async def test_a_snapshot_from_the_hook_closes_the_gap(app, queue):
    feed = Feed(app, queue)
    feed.snapshot = 4
    async with running(app):
        await feed.send("a", 1, 4, 5)
        await feed.expect("a", 1, *GAP, (Quality.OK, "snapshot"), 5)
        [letter] = await dead_letters(app, queue, 1)
    assert (letter.body, letter.cause) == (b"4", "stale")


async def test_a_recap_message_sets_the_position_even_backwards(app, queue):
    feed = Feed(app, queue)
    async with running(app):
        await feed.send("a", 1, 4)
        await feed.send("a", 3, recap=True)
        await feed.send("a", 0, recap="true")
        await feed.send("a", "1")
        await feed.expect("a", 1, *GAP, 3, (Quality.OK, "recap"), 4, 0, 1)


async def test_an_unanswered_recap_is_reported_and_requested_again(app, queue):
    feed = Feed(app, queue, sequence=SEQUENCE | {"recap_timeout": "100ms"})
    errors = []

    @app.on_error
    async def answer_next_time(event):
        errors.append((event.kind, event.subject))
        feed.snapshot = 3

    async with running(app):
        await feed.send("a", 1, 4)
        await eventually(lambda: 4 in feed.log["a"])
    assert errors[0] == ("recap_unanswered", "a")
    assert feed.log["a"][-3:] == ["recap?", (Quality.OK, "snapshot"), 4]


async def test_duplicates_are_stale_until_redriven_and_unnumbered_ones_are_kept(app, queue):
    feed = Feed(app, queue)
    async with running(app):
        await feed.send("a", 1, 2, 1, "two", 3)
        letters = {letter.cause: letter for letter in await dead_letters(app, queue, 2)}
        assert letters["undecodable"].body == b"two"
        await feed.expect("a", 1, 2, 3)
        await app.queue(queue).redrive([letters["stale"].id])
        await feed.expect("a", 1, 2, 3, 1)
        await feed.send("a", 4)
        await feed.expect("a", 1, 2, 3, 1, 4)


async def test_a_failure_is_retried_in_place_and_a_dead_letter_advances(app, queue):
    def act(message):
        return {b"1": ValueError(), b"2": Discard()}.get(message.body)

    feed = Feed(app, queue, act)
    async with running(app):
        await feed.send("a", 1, 2, 3)
        await feed.expect("a", 1, 1, 1, 2, 3)
        letters = await dead_letters(app, queue, 2)
    assert {(x.cause, x.attempts) for x in letters} == {("exhausted", 3), ("discarded", 1)}


async def test_held_messages_that_fill_prefetch_make_room_for_the_recap(app, queue):
    feed = Feed(app, queue, concurrency=1, prefetch=5)
    async with running(app):
        await feed.send("a", 1, *range(4, 12))
        await feed.send("a", 9, recap=True)
        await feed.expect("a", 1, *GAP, 9, (Quality.OK, "recap"), 10, 11)
        letters = await dead_letters(app, queue, 6)
    assert sorted(int(letter.body) for letter in letters) == [4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("retrying", [False, True])
async def test_a_standby_takes_over_in_order(new_app, queue, retrying):
    def act(message):
        if message.body == b"10" and retrying:
            active.app.stop()
            return ValueError()
        if message.body == b"9" and not retrying:
            active.app.stop()
        return None

    active, standby = Feed(new_app(), queue, act), Feed(new_app(), queue)
    async with running(active.app):
        await active.send("a", 0)
        await settled(active.app, queue)
        await active.expect("a", 0)
        async with running(standby.app):
            active.app.subscription(queue).pause()
            await active.send("a", *range(1, 30))
            assert not standby.log
            active.app.subscription(queue).resume()
            await standby.expect("a", *range(10, 30))
            await dead_letters(standby.app, queue, 0)
    assert active.log["a"] == list(range(11 if retrying else 10))


async def test_a_slow_dead_letter_hook_does_not_cost_more_held_messages(app, queue):
    feed = Feed(app, queue, prefetch=20, concurrency=1)
    entered, gate = asyncio.Event(), asyncio.Event()

    @app.on_dead_letter
    async def slow(event):
        entered.set()
        await gate.wait()

    async with running(app):
        await feed.send("A", 1, *range(3, 23))
        await entered.wait()
        await asyncio.sleep(0.3)
        gate.set()
        await dead_letters(app, queue, 2)


async def test_a_gaps_hooks_finish_before_destroy(app, queue):
    feed = Feed(app, queue)
    app.on_destroy(lambda event: feed.log["A"].append("destroy"))

    @app.on_gap
    async def stop_meanwhile(event):
        app.stop()
        await asyncio.sleep(0.2)

    async with running(app) as run:
        await feed.send("A", 1, 3)
        await run
    assert feed.log["A"] == [1, ("gap", 2, 3), "recap?", (Quality.STALE, "gap"), "destroy"]


async def test_a_batch_that_cannot_grow_does_not_wait(app, queue):
    batches = []
    app.batch_handler(queue, wait="10m", sequence={"header": "seq"})(batches.append)
    async with running(app):
        for number in range(3):
            await app.publish(queue, number, headers={"seq": number})
        await eventually(lambda: len(batches) == 3, 10)
    assert batches == [[0], [1], [2]]
