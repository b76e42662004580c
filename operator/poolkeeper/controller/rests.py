"""How long a busy loop rests between passes, which batches what happens meanwhile."""

import asyncio

# Together, the loops work about one part in so many.
_FACTOR = 8
_SHORTEST, _LONGEST = 0.01, 1.0


class Rests:
    def __init__(self) -> None:
        self._resting = 0

    async def after(self, worked: float) -> None:
        self._resting += 1
        try:
            await asyncio.sleep(min(max(_FACTOR * worked * self._resting, _SHORTEST), _LONGEST))
        finally:
            self._resting -= 1
