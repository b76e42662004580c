"""The time of day. Everything that needs it is handed a clock, so that it can also run on virtual time."""

import asyncio
import time


class Clock:
    """Tells the real time. Simulations and tests pass a clock with virtual time instead."""

    def now(self) -> float:
        """Seconds since 1970, for what is stored, shown, or compared with a cloud's times."""
        return time.time()

    def steady(self) -> float:
        """The event loop's monotonic time in seconds, for waits and intervals."""
        return asyncio.get_running_loop().time()
