"""Keeps the list prices of a cloud pool that states none up to date."""

import asyncio
import logging
from collections.abc import Callable
from datetime import datetime

from poolkeeper.api.conditions import Problem, timestamp
from poolkeeper.api.pool_status import ListPrices
from poolkeeper.backends.provider import Context, PriceSource, SecretReader
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.jobs.pool import Pool

log = logging.getLogger(__name__)

_REFRESH_AFTER = 24 * 3600.0
_FIRST_PAUSE = 60.0
_LONGEST_PAUSE = 300.0


class PriceWatch:
    """Looks prices up in the background, and stores them in the pool's status. A failure keeps the last good ones."""

    def __init__(
        self,
        tracked: TrackedPool,
        pool: Pool,
        price_source: PriceSource | None,
        secret: SecretReader,
        context: Context,
        wake: Callable[[], None],
    ) -> None:
        self._tracked = tracked
        self._pool = pool
        self._price_source = price_source
        self._secret = secret
        self._context = context
        self._wake = wake
        self._machine: str | None = None
        self._generation: int | None = None
        self._lookups: asyncio.Task[None] | None = None

    @property
    def is_awaited(self) -> bool:
        """Whether new jobs should wait for the first answer, so that none of their time goes uncounted."""
        pool = self._pool
        return self._machine is not None and pool.spec.prices is None and pool.price_error is None

    def update(self) -> None:
        """Call this in each pass. It starts afresh after an edit, which may change the machine or mend the login."""
        pool = self._pool
        machine = None
        if self._price_source and not self._tracked.states_prices:
            machine = self._price_source.machine(pool)
        if pool.status.prices and pool.status.prices.machine != machine:
            pool.status.prices = None
            self._tracked.apply_prices()
        generation = pool.status.observed_generation
        if machine == self._machine and generation == self._generation:
            return
        self.close()
        self._machine = machine
        self._generation = generation
        pool.price_error = None
        if machine:
            self._lookups = asyncio.create_task(self._keep_fresh(machine))

    async def _keep_fresh(self, machine: str) -> None:
        speedup = self._context.settings.cloud_speedup
        pause = _FIRST_PAUSE
        while True:
            age = self._age_of_prices()
            if age is not None and age < _REFRESH_AFTER / speedup:
                # A sleep doesn't count the time in which a laptop is suspended.
                await asyncio.sleep(_LONGEST_PAUSE / speedup)
                continue
            self._pool.price_error = await self._look_up(machine)
            self._wake()
            if self._pool.price_error:
                await asyncio.sleep(pause / speedup)
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                pause = _FIRST_PAUSE

    def _age_of_prices(self) -> float | None:
        known = self._pool.status.prices
        if known is None or (known.spot is None and self._pool.spec.on_spot):
            return None
        return self._context.clock.now() - datetime.fromisoformat(known.time).timestamp()

    async def _look_up(self, machine: str) -> str | None:
        """Returns why it failed, if it did."""
        assert self._price_source
        try:
            prices = await self._price_source.look_up(self._pool, self._secret, self._context)
        except Problem as problem:
            return str(problem)
        except Exception:
            # New jobs wait for an answer, so even a fault must give one.
            log.exception("can't read the price list for %s", machine)
            return "the price list is not in the expected form"
        if prices.spot is None and self._pool.spec.on_spot:
            return f"the price list has no spot price for {machine}"
        now = timestamp(self._context.clock.now())
        self._pool.status.prices = ListPrices(machine=machine, spot=prices.spot, dedicated=prices.dedicated, time=now)
        return None

    def close(self) -> None:
        if self._lookups:
            self._lookups.cancel()
        self._lookups = None
