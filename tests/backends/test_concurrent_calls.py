"""Running many calls a few at a time."""

import asyncio

import pytest

from poolkeeper.backends.accounts import CALLS_AT_ONCE, run_concurrently
from tests.support.rig import on_virtual_time


@on_virtual_time
async def test_all_steps_run_a_few_at_a_time_and_the_first_ones_failure_is_raised():
    ended = []

    async def step(number):
        await asyncio.sleep(2 if number == 1 else 1)
        ended.append(asyncio.get_running_loop().time())
        if number:
            raise ValueError(number)

    with pytest.raises(ValueError, match=r"^1$"):
        await run_concurrently(map(step, range(2 * CALLS_AT_ONCE - 1)))
    assert ended == [1] * (CALLS_AT_ONCE - 1) + [2] * CALLS_AT_ONCE


@on_virtual_time
async def test_no_step_starts_or_goes_on_after_a_cancellation():
    marks = []

    async def step():
        marks.append("started")
        await asyncio.sleep(10)
        marks.append("ended")

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run_concurrently(step() for _ in range(3 * CALLS_AT_ONCE)), 1)
    await asyncio.sleep(60)
    assert marks == ["started"] * CALLS_AT_ONCE
