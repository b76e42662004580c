"""How many dedicated nodes stand in for spot nodes that can't be had."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning import tuning
from poolkeeper.planning.observation import Observation


@dataclass
class Timer:
    """Measures how long a condition has been true without a break."""

    since: float | None = None

    def held(self, condition: bool, seconds: float, now: float) -> bool:
        """Record the condition's present value, and return whether it has been true for `seconds`."""
        if not condition:
            self.since = None
            return False
        if self.since is None:
            self.since = now
        return now - self.since >= seconds

    def lasted(self, now: float) -> float:
        return 0.0 if self.since is None else now - self.since


class DedicatedFallback:
    """Buys dedicated nodes once spot has been short for a while, and releases them once it has been back a while."""

    def __init__(self, dedicated: int) -> None:
        self.dedicated = dedicated
        self._short = Timer()
        self._spare = Timer()

    def short_for(self, now: float) -> float:
        return self._short.lasted(now)

    def fill_up(self, total: int, seen: Observation) -> None:
        """Buy all the nodes that spot doesn't give, and leave no room to probe whether spot is back."""
        self.dedicated = max(0, total - seen.nodes.spot.usable - seen.nodes.spot.booting)

    def decide(self, total: int, max_nodes: int, seen: Observation, buy_after: float, hold: float, now: float) -> int:
        """Keep `total` nodes working, whatever spot does."""
        spot = seen.nodes.spot.usable + seen.nodes.spot.booting
        short = seen.spot_missing > 0
        # The only way to learn that spot is back is to keep asking, and that takes a place under maxNodes.
        if max_nodes <= 1:
            room = 1
        elif short:
            room = max_nodes - (spot + 1)
        else:
            room = max_nodes - spot * tuning.SPOT_GROWTH
        wanted = 0
        if short or spot:
            wanted = max(0, min(total - spot, room))
        self.dedicated = min(self.dedicated, total)
        if self._short.held(short, buy_after, now):
            self.dedicated = max(self.dedicated, wanted)
        # With all of maxNodes dedicated, nothing tells whether spot is back, so one node goes. A pool of a single node
        # keeps it until the work ends.
        if self.dedicated >= max_nodes:
            wanted = max(1, max_nodes - 1)
        if self._spare.held(wanted < self.dedicated, hold, now):
            self.dedicated = wanted
            self._spare.since = None
        return self.dedicated


def last_position_for_bought_nodes(snapshots: Sequence[JobSnapshot], fair_slots: Iterable[float]) -> int:
    """Return the position of the last job for which deadlines buy nodes, or -1. `snapshots` are in rank order.

    The work behind the last deadline is in nobody's way, unless owners compete for the pool. Then some jobs
    have a limit in `fair_slots`.
    """
    with_deadline = (position for position, snapshot in enumerate(snapshots) if snapshot.spec.finish_within)
    last_deadline = max(with_deadline, default=-1)
    owners_compete = any(map(math.isfinite, fair_slots))
    return len(snapshots) - 1 if owners_compete and last_deadline >= 0 else last_deadline
