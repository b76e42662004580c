"""What the loops of all pools share."""

import asyncio
from dataclasses import dataclass

from poolkeeper.backends.provider import Context
from poolkeeper.backends.registry import Providers
from poolkeeper.controller.job_table import JobTable
from poolkeeper.controller.plans import Plans
from poolkeeper.controller.secrets import Secrets
from poolkeeper.controller.sharing import Sharing
from poolkeeper.controller.uid_registry import UidRegistry

# A loop pauses this many times as long as its pass took, for each loop that is pausing. That limits their total load.
_PAUSE_FACTOR = 8
_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 1.0


class PassThrottle:
    """Makes busy loops pause between passes, so that one pass handles all that happened during the pause."""

    def __init__(self) -> None:
        self._pausing = 0

    async def pause(self, pass_seconds: float) -> None:
        self._pausing += 1
        try:
            seconds = _PAUSE_FACTOR * pass_seconds * self._pausing
            await asyncio.sleep(min(max(seconds, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        finally:
            self._pausing -= 1


@dataclass(frozen=True)
class LoopContext:
    """The backends' `Context`, together with the parts of the controller that every pool's loop uses."""

    context: Context
    providers: Providers
    table: JobTable
    uids: UidRegistry
    secrets: Secrets
    throttle: PassThrottle
    plans: Plans
    sharing: Sharing
