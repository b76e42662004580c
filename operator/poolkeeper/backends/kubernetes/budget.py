"""A pod pool's nodes. They are slices of a budget, and the cluster's scheduler decides where a pod really runs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from poolkeeper.api.pool_status import NodeCounts, PoolNodes
from poolkeeper.api.units import Resources
from poolkeeper.backends.kubernetes.pods import Pod
from poolkeeper.backends.kubernetes.try_spec import Capacity, TrySpec
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef, JobSnapshot
from poolkeeper.planning.observation import Observation, whole_nodes
from poolkeeper.planning.packing import Packing
from poolkeeper.planning.placement import is_fragmented
from poolkeeper.planning.slices import Slice

_CAPACITIES: tuple[Capacity, ...] = ("Spot", "Dedicated")


class Held(NamedTuple):
    """A try that has a place in the budget."""

    try_spec: TrySpec
    # None until it has been created.
    pod: Pod | None

    @property
    def finds_no_node(self) -> bool:
        return bool(self.pod and self.pod.finds_no_node)

    @property
    def has_node(self) -> bool:
        return bool(self.pod and self.pod.node)


class PodBudget:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        # The slices that admit tasks, by number, with the capacity that their next pods get.
        self.open: dict[int, Capacity] = {}
        self._held: Sequence[Held] = ()
        self._slices: dict[int, Slice] = {}
        # When a spot pod last found no node. None once one has found a node since.
        self._spot_short_at: float | None = None
        self._spot_with_node: set[str] = set()

    def book(self, held: Sequence[Held], snapshots: Mapping[JobRef, JobSnapshot], now: float) -> None:
        """Starts afresh from what exists."""
        self._held, self._slices = held, {}
        for try_spec, pod in held:
            began = (pod.started or pod.created) if pod else now
            ends = math.inf if try_spec.expected_seconds is None else began + try_spec.expected_seconds
            self._slice(try_spec.slice).book(
                snapshots[try_spec.job], try_spec.task, try_spec.attempt, try_spec.request, ends
            )
        spot = [each for each in held if each.try_spec.capacity == "Spot"]
        with_node = {each.pod.uid for each in spot if each.pod and each.has_node}
        if any(each.finds_no_node for each in spot):
            self._spot_short_at = now
        elif with_node - self._spot_with_node or not self.open:
            self._spot_short_at = None
        self._spot_with_node = with_node

    def _slice(self, number: int) -> Slice:
        if number not in self._slices:
            self._slices[number] = Slice(number, self._pool.node)
        return self._slices[number]

    def resize(self, spot: int, dedicated: int) -> bool:
        """Slices that run something stay open, and keep their capacity if they can. True if anything changes."""
        limit, before = self._pool.spec.node_limit, self.open
        on_nodes = {capacity: dict.fromkeys(range(limit), 0) for capacity in _CAPACITIES}
        for each in self._held:
            if each.try_spec.slice < limit and not each.finds_no_node:
                on_nodes[each.try_spec.capacity][each.try_spec.slice] += each.try_spec.request.cpu
        on_spot, on_dedicated = on_nodes.values()
        by_dedicated = sorted(range(limit), key=lambda n: (-on_dedicated[n], on_spot[n], before.get(n) != "Dedicated"))
        by_spot = sorted(by_dedicated[dedicated:], key=lambda n: (-on_spot[n], before.get(n) != "Spot", n))
        self.open = dict.fromkeys(by_dedicated[:dedicated], "Dedicated")
        self.open.update(dict.fromkeys(by_spot[:spot], "Spot"))
        return self.open != before

    def holds_all(self) -> bool:
        """Whether the open slices together have room for every try, wherever each is booked."""
        for capacity in _CAPACITIES:
            booked = Resources()
            for each in self._held:
                if each.try_spec.capacity == capacity:
                    booked = booked.plus(each.try_spec.request)
            opened = sum(each == capacity for each in self.open.values())
            if any(need > have * opened for need, have in zip(booked, self._pool.node, strict=True)):
                return False
        return True

    def slices_in_order(self, try_spot_again_after: float, now: float) -> list[Slice]:
        """Spot goes first unless it is short. Only a pod can tell that it is back, so now and then it does even so."""
        is_short = self._spot_short_at is not None and now - self._spot_short_at < try_spot_again_after
        first = "Dedicated" if is_short else "Spot"
        return [self._slice(n) for n in sorted(self.open, key=lambda n: (self.open[n] != first, n))]

    def observe(self, snapshots: Iterable[JobSnapshot]) -> Observation:
        counts = {capacity: self._count(capacity) for capacity in _CAPACITIES}
        (spot, spot_missing), (dedicated, _) = counts.values()
        booked = Resources()
        for each in self._held:
            if not each.finds_no_node:
                booked = booked.plus(each.try_spec.request)
        slices = [self._slice(number) for number in self.open]
        fragmented = is_fragmented(snapshots, slices, self._pool.spec.node_limit)
        nodes, draining = PoolNodes(spot=spot, dedicated=dedicated), spot.draining + dedicated.draining
        return Observation(Packing(self._pool.node), nodes, draining, booked, fragmented, spot_missing)

    def _count(self, capacity: Capacity) -> tuple[NodeCounts, int]:
        """Also how many are missing. In a shortage, a slice is supply only as far as its pods have found nodes."""
        held = [each for each in self._held if each.try_spec.capacity == capacity]
        opened = sum(each == capacity for each in self.open.values())
        draining = {each.try_spec.slice for each in held if each.has_node and each.try_spec.slice not in self.open}
        is_short = self._spot_short_at is not None if capacity == "Spot" else any(each.finds_no_node for each in held)
        if not is_short:
            return NodeCounts(usable=opened, draining=len(draining)), 0
        packing = Packing(self._pool.node)
        in_use = (each.try_spec for each in held if each.has_node and each.try_spec.slice in self.open)
        usable = min(opened, whole_nodes(sum(packing.nodes_for(try_spec.request, 1) for try_spec in in_use)))
        return NodeCounts(usable=usable, draining=len(draining)), max(1, opened - usable)
