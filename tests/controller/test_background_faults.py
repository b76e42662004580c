"""Background work goes on after an exception that nobody foresaw."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

from poolkeeper.api import names
from poolkeeper.backends.provider import Context
from poolkeeper.controller.cluster import Ref
from poolkeeper.controller.garbage_collection import collect_garbage_forever
from poolkeeper.controller.status_timer import StatusTimer, WriteLimits
from poolkeeper.settings import Settings
from tests.support.rig import on_virtual_time


def take_logged_faults(caplog):
    """Clears the log, since `on_virtual_time` fails a test that leaves an exception in it."""
    messages = [record.getMessage() for record in caplog.records if record.exc_info]
    caplog.clear()
    return messages


@on_virtual_time
async def test_a_status_write_that_raises_is_logged_and_tried_again(caplog):
    tried_at = []

    async def save():
        tried_at.append(asyncio.get_running_loop().time())
        if len(tried_at) == 1:
            raise ValueError("unforeseen")
        timer.record_saving()

    timer = StatusTimer(Ref(names.JOB_KIND, "lab", "job", "uid"), save, WriteLimits())
    timer.record_change()
    await asyncio.sleep(10)
    assert not timer.unsaved
    first, second = tried_at
    assert round(second - first) == 1
    assert take_logged_faults(caplog) == ["status not written"]


@on_virtual_time
async def test_garbage_collection_outlives_a_provider_that_raises(caplog):
    broken = AsyncMock(side_effect=ValueError("unforeseen"))
    healthy = AsyncMock()
    providers = {"broken": SimpleNamespace(collect_garbage=broken), "healthy": SimpleNamespace(collect_garbage=healthy)}
    known = SimpleNamespace(owned_uids=set())
    collecting = asyncio.create_task(collect_garbage_forever(known, providers, Context(Settings())))
    await asyncio.sleep(150)
    collecting.cancel()
    assert (broken.await_count, healthy.await_count) == (2, 2)
    assert take_logged_faults(caplog) == ["can't tidy up after broken pools"] * 2
