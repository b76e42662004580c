"""How many dedicated nodes stand in for spot nodes that can't be had."""

from dataclasses import dataclass

from poolkeeper.planning import tuning
from poolkeeper.planning.observation import Observation


@dataclass
class Timer:
    since: float | None = None

    def held(self, condition: bool, seconds: float, now: float) -> bool:
        if not condition:
            self.since = None
            return False
        if self.since is None:
            self.since = now
        return now - self.since >= seconds

    def lasted(self, now: float) -> float:
        return 0.0 if self.since is None else now - self.since


class DedicatedFallback:
    """Buys after spot has been short for a while and lets go after it has been back for a while."""

    def __init__(self, dedicated: int) -> None:
        self.dedicated = dedicated
        self._short = Timer()
        self._spare = Timer()

    def short_for(self, now: float) -> float:
        return self._short.lasted(now)

    def fill_up(self, total: int, seen: Observation) -> None:
        """Buys all that spot doesn't give, with no place left for asking whether it is back."""
        if seen.spot_missing or self.dedicated:
            self.dedicated = max(0, total - seen.nodes.spot.usable - seen.nodes.spot.booting)

    def decide(self, total: int, max_nodes: int, seen: Observation, buy_after: float, hold: float, now: float) -> int:
        """Keep `total` nodes working, whatever spot does."""
        spot = seen.nodes.spot.usable + seen.nodes.spot.booting
        short = seen.spot_missing > 0
        # The only way to learn that spot is back is to keep asking, and that takes a place under maxNodes.
        room = max_nodes - (spot + 1 if short else spot * tuning.SPOT_GROWTH) if max_nodes > 1 else 1
        wanted = max(0, min(total - spot, room)) if short or spot else 0
        self.dedicated = min(self.dedicated, total)
        if self._short.held(short, buy_after, now):
            self.dedicated = max(self.dedicated, wanted)
        # With every place taken, nothing tells whether spot is back. A single node is kept until the work ends.
        blind = self.dedicated >= max_nodes
        if blind:
            wanted = max(1, max_nodes - 1)
        if self._spare.held(wanted < self.dedicated, hold, now):
            self.dedicated = wanted
            self._spare.since = None
        return self.dedicated
