"""When a pool's prices are looked up again."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.pool_status import PoolStatus
from poolkeeper.controller.price_watch import PriceWatch
from tests.support.rig import on_virtual_time


@on_virtual_time
async def test_an_edit_of_the_pool_replaces_the_error_of_an_earlier_look_up_at_once():
    pool = SimpleNamespace(status=PoolStatus(), price_error=None)
    errors = [Problem(Reason.PRICES_UNAVAILABLE, why) for why in ("no login", "the API is off")]
    source = SimpleNamespace(machine=lambda _: "n2-standard-4", look_up=AsyncMock(side_effect=errors))
    context = SimpleNamespace(settings=SimpleNamespace(cloud_speedup=1))
    watch = PriceWatch(SimpleNamespace(states_prices=False), pool, source, AsyncMock(), context, Mock())
    for generation, error in ((1, "no login"), (1, "no login"), (2, "the API is off")):
        pool.status.observed_generation = generation
        watch.update()
        await asyncio.sleep(1)
        assert pool.price_error == error
    watch.close()
