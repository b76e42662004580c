"""Runs a coroutine that has things to clean up."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any


def run_until_interrupted(work: Coroutine[Any, Any, None]) -> bool:
    """False if a signal cut it short. Only the first signal counts, so that clean-up isn't cut short too."""

    async def supervise() -> bool:
        task = asyncio.create_task(work)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        await asyncio.wait([task])
        return not task.cancelled() and task.result() is None

    return asyncio.run(supervise())
