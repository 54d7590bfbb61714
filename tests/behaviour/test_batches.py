import asyncio
from collections import UserList

import pytest

from tests.support import dead_letters, eventually, running, settled
from workerkit import BatchError, Discard, Message, Retry, Subscription

BAD = {13, 50, 99}


def by_list(numbers):
    return [ValueError(n) if n in BAD else None for n in numbers]


def by_batch_error(numbers):
    raise BatchError({i: Discard() for i, n in enumerate(numbers) if n in BAD})


def by_raising(numbers):
    if BAD & set(numbers):
        raise ValueError("something in here is bad")


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("report", [by_list, by_batch_error, by_raising])
async def test_three_bad_items_take_no_others_with_them(app, queue, report, plain):
    stored = []

    def handle(numbers: list[int]):
        if report is by_raising:
            report(numbers)
        stored.extend(set(numbers) - BAD)
        return report(numbers)

    async def handle_async(numbers: list[int]):
        return handle(numbers)

    app.batch_handler(queue, size=100)(handle if plain else handle_async)
    async with running(app):
        await app.publish_many(queue, range(100))
        await eventually(lambda: len(stored) >= 97)
        letters = await dead_letters(app, queue, 3)
        await settled(app, queue)
    assert {int(letter.body) for letter in letters} == BAD
    assert sorted(stored) == sorted(set(range(100)) - BAD)


async def test_a_batch_closes_on_size_or_shutdown(app, queue):
    batches = []

    @app.batch_handler(queue, size=10, wait="10m")
    async def handle(numbers: list[int], messages: list[Message]):
        assert numbers == [int(message.body) for message in messages]
        batches.append(numbers)

    async with running(app):
        await app.publish_many(queue, range(25))
        await eventually(lambda: len(batches) == 2 and app.subscription(queue).unsettled == 5)
    assert batches == [list(range(10)), list(range(10, 20)), list(range(20, 25))]


async def test_a_batch_closes_on_time(app, queue):
    batches = []
    app.batch_handler(queue, wait="100ms")(batches.append)
    async with running(app):
        await app.publish(queue, 1)
        assert await eventually(lambda: batches) == [[1]]


@pytest.mark.parametrize(
    "result", [[None], BatchError({2: Discard()}), BatchError({-1: None}), Retry(0)]
)
async def test_one_result_or_a_misaligned_one_goes_for_the_whole_batch(app, queue, result):
    attempts = []

    @app.batch_handler(queue, size=2, wait="10m")
    async def handle(messages: list[Message]):
        attempts.append([message.attempt for message in messages])
        return result if len(attempts) == 1 else None

    async with running(app):
        await app.publish_many(queue, [1, 2])
        await eventually(lambda: len(attempts) == 2)
    assert attempts == [[1, 1], [2, 2]]


async def test_an_undecodable_item_is_left_out_and_wait_keeps_the_indexes(app, queue):
    seen = []

    @app.batch_handler(queue, size=3, wait="10m")
    async def handle(numbers: list[int], subscription: Subscription):
        seen.append((numbers, subscription.deliveries()[0]))
        await asyncio.sleep(0)
        raise BatchError({1: Discard("last")})

    async with running(app):
        await app.publish_many(queue, [b"?", b"1", b"2"])
        letters = await dead_letters(app, queue, 2)
        [(numbers, delivery)] = seen
        with pytest.raises(BatchError) as failure:
            await delivery.wait()
    assert numbers == [1, 2]
    assert {(x.body, x.cause) for x in letters} == {(b"?", "undecodable"), (b"2", "discarded")}
    assert [delivery.messages[index].body for index in failure.value.results] == [b"?", b"2"]


class LazyRows(UserList):
    def __len__(self):
        raise ConnectionError("the cursor is closed")


@pytest.mark.parametrize(
    ("result", "reason"),
    [(BatchError({0: "no such row"}), "was given a str"), (LazyRows(), "the cursor is closed")],
    ids=["text", "lazy"],
)
async def test_a_result_that_cannot_be_read_is_a_failure(local_app, queue, result, reason):
    local_app.batch_handler(queue, size=1)(lambda numbers: result)
    async with running(local_app):
        await local_app.publish(queue, 1)
        [letter] = await dead_letters(local_app, queue, 1)
    assert reason in letter.reason


async def test_a_result_that_raises_when_looked_at_fails_only_its_item(local_app, queue):
    class Unbound:
        def __getattribute__(self, name):
            raise RuntimeError("not bound")

    @local_app.batch_handler(queue, size=5)
    async def handle(numbers: list[int]):
        return [Unbound() if number in BAD else None for number in numbers]

    async with running(local_app):
        await local_app.publish_many(queue, range(100))
        letters = await dead_letters(local_app, queue, 3)
        await settled(local_app, queue)
    assert {(int(each.body), each.error_type) for each in letters} == {
        (number, "RuntimeError") for number in BAD
    }
