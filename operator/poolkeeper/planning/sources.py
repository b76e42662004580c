"""Where a job with several pools can get lanes. A source is the spot or the dedicated nodes of one pool."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poolkeeper.jobs.pool import Pool
from poolkeeper.planning.fallback import Timer
from poolkeeper.planning.pace import Pace

# Losses change the order of pools only in steps of this share of the price, so that the list breaks near ties.
_WASTE_STEP = 0.05


class Supply(NamedTuple):
    """What a pool's nodes of one capacity are to a job, in lanes."""

    # Those that run its tasks or could, with and without the nodes that boot.
    expected: int = 0
    usable: int = 0
    # Those that run its tasks, on nodes that drain too.
    busy: int = 0
    # The pool itself knows that no more will come soon.
    is_short: bool = False


class Outlook(NamedTuple):
    """One pool as a job sees it, in the pool's latest pass."""

    pool: Pool
    per_node: int
    # The most lanes that the jobs before it leave.
    room: int
    # The lanes that other jobs' running tasks leave.
    unbooked: int
    spot: Supply
    dedicated: Supply
    # None unless a lane can hold several tasks.
    lanes_taken: int | None
    wave_seconds: float | None


@dataclass(eq=False)
class LaneSource:
    outlook: Outlook
    is_spot: bool
    # The lanes that it should have, and those that it has been given, which wait for other pools to free them.
    goal: int = 0
    given: int = 0
    # What it could give when it last fell short, and when that was. None once it has given more.
    ceiling: int | None = None
    short_at: float = -math.inf
    waste: float = 0.0
    _unbooked: int = 0
    _lacking: Timer = field(default_factory=Timer)
    _recovered: Timer = field(default_factory=Timer)

    @property
    def supply(self) -> Supply:
        return self.outlook.spot if self.is_spot else self.outlook.dedicated

    @property
    def room(self) -> int:
        outlook = self.outlook
        return outlook.room if self.is_spot else min(outlook.room, outlook.pool.spec.dedicated_limit * outlook.per_node)

    @property
    def can_give(self) -> int:
        return self.room if self.ceiling is None else min(self.room, self.ceiling)

    @property
    def price(self) -> float | None:
        """Of a lane."""
        price = self.outlook.pool.spec.node_price(self.is_spot)
        return None if price is None else price / self.outlook.per_node

    def follow(self, pace: Pace, now: float) -> None:
        """Whatever the cause, a source that doesn't give what it is asked for is short."""
        supply, pool = self.supply, self.outlook.pool
        patience = pace.resize_patience if pool.traits.boots or pool.spec.on_spot else pace.reaction
        if pool.traits.boots and not supply.is_short:
            patience = pace.boot + pace.evaluation
        if self._lacking.held(supply.expected < self.given, patience, now):
            self.ceiling, self.short_at, self._unbooked = supply.expected, now, self.outlook.unbooked
        elif self.outlook.unbooked > self._unbooked and not (self.is_spot or pool.traits.boots):
            # The user's own machines show their room without being asked.
            self.ceiling = None
        gives_more = self.ceiling is not None and supply.expected >= self.given and supply.expected > self.ceiling
        # A node can seem to boot until the cloud has got round to refusing it.
        is_certain = self.ceiling is not None and supply.busy > self.ceiling
        if self._recovered.held(gives_more, 0 if is_certain else 2 * pace.reaction, now):
            self.ceiling = None


def in_order(sources: Sequence[LaneSource]) -> dict[LaneSource, float]:
    """The cheapest first, each with its price for work that is kept. `sources` are in the order of the job's list.

    One without a price keeps its place behind the one before it. Losses reorder only spot sources, among themselves.
    """
    price = min((each.price for each in sources if each.price is not None), default=1.0)
    prices = {}
    for source in sources:
        price = price if source.price is None else source.price
        prices[source] = price
    ordered = sorted(sources, key=prices.__getitem__)
    for source in sources:
        prices[source] *= 1 + source.waste // _WASTE_STEP * _WASTE_STEP
    spot = iter(sorted((each for each in ordered if each.is_spot), key=prices.__getitem__))
    return {chosen: prices[chosen] for chosen in (next(spot) if each.is_spot else each for each in ordered)}
