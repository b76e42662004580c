"""Runs a coroutine so that it can clean up after a signal."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any


def run_until_interrupted(work: Coroutine[Any, Any, None]) -> bool:
    """Returns False if a signal cancelled `work`. Later signals are ignored, so that the clean-up can finish."""

    async def supervise() -> bool:
        task = asyncio.create_task(work)

        def cancel_once() -> None:
            if not task.cancelling():
                task.cancel()

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, cancel_once)
        await asyncio.wait([task])
        return not task.cancelled() and task.result() is None

    return asyncio.run(supervise())
