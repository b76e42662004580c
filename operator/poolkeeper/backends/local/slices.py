"""Counts a local pool's nodes, which are node-sized slices of the host."""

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
    """Tracks which slices of the host are open to new tasks, and which are draining."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        # All slices, by number. Those that aren't open are draining.
        self._all: dict[int, Slice] = {}
        self.open: list[Slice] = []

    def resize(self, count: int) -> None:
        """Leaves `count` slices open, the busiest first. Any other slice that has tasks drains."""
        if count == len(self.open) == len(self._all):
            return
        for number in range(count):
            self._all.setdefault(number, Slice(number, self._pool.node))
        limit = self._pool.spec.node_limit
        ranked = sorted(
            self._all.values(), key=lambda slice_: (slice_.number >= limit, -slice_.booked.cpu, slice_.number)
        )
        self.open = sorted(ranked[:count], key=lambda slice_: slice_.number)
        in_use = [slice_ for slice_ in ranked if slice_.bookings]
        self._all = {slice_.number: slice_ for slice_ in self.open + in_use}

    def observe(self, snapshots: Iterable[JobSnapshot]) -> Observation:
        """Counts the slices, after giving each the pool's present node size and dropping those that have drained."""
        booked = Resources()
        for slice_ in self._all.values():
            slice_.size = self._pool.node
            booked = booked.plus(slice_.booked)
        self.resize(len(self.open))
        counts = NodeCounts(usable=len(self.open), draining=len(self._all) - len(self.open))
        nodes = PoolNodes(dedicated=counts)
        fragmented = is_fragmented(snapshots, self.open)
        return Observation(Packing(self._pool.node), nodes, counts.draining, booked, fragmented)
