"""What the random tests share: things that may happen, each with a weight."""

import contextlib


class NotNowError(Exception):
    """That can't happen just now."""


async def act_at_random(chance, weights):
    """Draws from `weights`, by async function, until one can happen. Returns its name."""
    while True:
        (act,) = chance.choices(list(weights), list(weights.values()))
        with contextlib.suppress(NotNowError):
            await act()
            return act.__name__
