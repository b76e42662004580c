"""The operator's share of the 60 calls a minute that Cloud Logging allows a whole project."""

from aiolimiter import AsyncLimiter

from poolkeeper.planning.pace import Pace

# Twelve calls at once and eighteen more within a minute come to half of the quota.
_BURST = 12
_REFILL_POLLS = 4
# This many calls of the burst are kept for reading the output of failed tries.
_KEPT_FOR_FAILURES = 8


class LogQuota:
    """Limits the rate of the operator's reads of Cloud Logging in one project, with priority for failed tries."""

    def __init__(self, pace: Pace) -> None:
        self._calls = AsyncLimiter(_BURST, _REFILL_POLLS * pace.poll)

    async def take(self, is_urgent: bool) -> bool:
        """Take one call from the quota, without waiting. False if there is no call to spare."""
        if not self._calls.has_capacity(1 if is_urgent else 1 + _KEPT_FOR_FAILURES):
            return False
        await self._calls.acquire()
        return True

    async def close(self) -> None:
        """There is nothing to close, but `Accounts` needs this method."""
