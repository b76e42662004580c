"""The operator's share of the 60 calls a minute that Cloud Logging allows a whole project."""

from aiolimiter import AsyncLimiter

from poolkeeper.planning.pace import Pace

# Twelve at once and eighteen more within a minute come to half of the quota.
_BURST, _REFILL_POLLS = 12, 4
# Only a failure may use these.
_KEPT_FOR_FAILURES = 8


class LogQuota:
    def __init__(self, pace: Pace) -> None:
        self._calls = AsyncLimiter(_BURST, _REFILL_POLLS * pace.poll)

    async def take(self, is_urgent: bool) -> bool:
        """False if there is no call to spare. It never waits."""
        if not self._calls.has_capacity(1 if is_urgent else 1 + _KEPT_FOR_FAILURES):
            return False
        await self._calls.acquire()
        return True

    async def close(self) -> None:
        """It holds nothing open."""
