"""A local pool's nodes: how many slices of the host there are, and which of them admit tasks."""

from collections.abc import Iterable

from poolkeeper.api.pool_status import NodeCounts, PoolNodes
from poolkeeper.api.units import Resources
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.observation import Observation
from poolkeeper.planning.packing import Packing
from poolkeeper.planning.placement import is_fragmented
from poolkeeper.planning.slices import Slice


class Slices:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        # By number. Those that aren't open are draining.
        self._all: dict[int, Slice] = {}
        self.open: list[Slice] = []

    def resize(self, count: int) -> None:
        """The busiest slices stay open. Others that have tasks drain."""
        if count == len(self.open) == len(self._all):
            return
        for number in range(count):
            self._all.setdefault(number, Slice(number, self._pool.node))
        limit = self._pool.spec.node_limit
        ranked = sorted(self._all.values(), key=lambda each: (each.number >= limit, -each.booked.cpu, each.number))
        self.open = sorted(ranked[:count], key=lambda each: each.number)
        self._all = {each.number: each for each in [*self.open, *(each for each in ranked if each.bookings)]}

    def observe(self, snapshots: Iterable[JobSnapshot]) -> Observation:
        """Also gives each slice the pool's present node size, and drops those that have drained."""
        booked = Resources()
        for each in self._all.values():
            each.size = self._pool.node
            booked = booked.plus(each.booked)
        self.resize(len(self.open))
        counts = NodeCounts(usable=len(self.open), draining=len(self._all) - len(self.open))
        nodes = PoolNodes(dedicated=counts)
        fragmented = is_fragmented(snapshots, self.open, self._pool.spec.node_limit)
        return Observation(Packing(self._pool.node), nodes, counts.draining, booked, fragmented)
