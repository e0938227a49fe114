"""Reading batches ahead, on both clients."""

import asyncio
import itertools

import numpy as np
import pytest

from clsched_client import InvalidArgument, NotFound, sync
from tests.support.arrays import assert_same, noise
from tests.support.servers import eventually

ARRAY = noise((8, 5, 6))


def batches(tensor, asked):
    for number in range(len(tensor)):
        asked.append(number)
        yield [tensor[number], {"x": tensor[number].T, "n": number}, (tensor[number], number)][number % 3]


def check(number, batch):
    if number % 3 == 1:
        batch = batch["x"].T, batch["n"]
    if number % 3:
        assert (type(batch), batch[1]) == (tuple, number)
    np.testing.assert_array_equal(batch[0] if number % 3 else batch, ARRAY[number])


@pytest.mark.parametrize("ahead", [0, 2, 20])
async def test_batches_come_in_order_and_so_many_are_read_ahead(client, blocking, ahead):
    asked = []
    for number, batch in enumerate(blocking.prefetch(batches(blocking.tensor(ARRAY), asked), ahead=ahead)):
        check(number, batch)
        assert len(asked) == min(number + 1 + ahead, 8)
    asked, seen = [], 0
    async for batch in client.prefetch(batches(client.tensor(ARRAY), asked), ahead=ahead):
        check(seen, batch)
        seen += 1
        await eventually(lambda: len(asked) == min(seen + ahead, 8))  # noqa: B023
    assert number + 1 == seen == 8


async def test_an_error_comes_at_its_batchs_turn(client, blocking):
    gone, also_gone = await client.put(ARRAY), blocking.put(ARRAY)
    await gone.delete()
    also_gone.delete()

    async def failing(make):
        yield client.tensor(ARRAY)
        yield make()

    for make, error in ((lambda t: t[0], NotFound), (lambda t: t[99], IndexError), (lambda t: 7, InvalidArgument)):
        results = client.prefetch(failing(lambda: make(gone)))  # noqa: B023
        assert_same(await anext(results), ARRAY)
        with pytest.raises(error):
            await anext(results)
        results = blocking.prefetch(make(also_gone) if n else blocking.tensor(ARRAY) for n in range(2))
        assert_same(next(results), ARRAY)
        with pytest.raises(error):
            next(results)


async def test_leaving_the_loop_cancels_the_rest(start):
    server = await start()
    client = await server.client()
    tensor = await client.put(ARRAY)
    endless = tensor.broadcast_to((2**40, *ARRAY.shape)).max(0)

    def on_thread():
        with sync.connect(server.address) as blocking:
            own = blocking.put(ARRAY)
            for _ in blocking.prefetch(
                itertools.chain([own], itertools.repeat(own.broadcast_to((2**40, *own.shape)).max(0)))
            ):
                wait(lambda: len(server.engine.jobs) == 2)
                break
            wait(lambda: not server.engine.jobs)

    def wait(state):
        asyncio.run_coroutine_threadsafe(eventually(state), loop).result()

    async for _ in client.prefetch(itertools.chain([tensor], itertools.repeat(endless))):
        await eventually(lambda: len(server.engine.jobs) == 2)
        break
    await eventually(lambda: not server.engine.jobs)
    loop = asyncio.get_running_loop()
    await asyncio.to_thread(on_thread)


def test_bad_arguments_are_refused_at_the_call(blocking):
    for given, options in ((blocking.tensor(ARRAY), {}), (3, {}), ([], {"ahead": -1}), ([], {"priority": "top"})):
        with pytest.raises(InvalidArgument):
            blocking.prefetch(given, **options)


def test_submit_gives_a_future_for_a_list_or_a_dict(blocking):
    tensor = blocking.tensor(ARRAY)
    listed, keyed = blocking.submit([tensor[1], tensor[2]]), blocking.submit({"a": tensor[3]})
    assert_same(np.stack([*listed.result(), keyed.result()["a"]]), ARRAY[1:4])


async def test_a_source_that_pauses_holds_back_no_batch_and_batches_may_be_nested(client):
    async def live():
        yield {"x": [client.tensor(ARRAY)[1]]}
        await asyncio.Event().wait()

    results = client.prefetch(live())
    assert_same((await anext(results))["x"][0], ARRAY[1])
    await results.aclose()
