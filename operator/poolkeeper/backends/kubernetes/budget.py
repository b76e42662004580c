"""Counts a Kubernetes pool's nodes, which are not machines but node-sized slices of a budget.

The cluster's scheduler decides where a pod really runs.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from poolkeeper.api.pool_status import NodeCounts, PoolNodes
from poolkeeper.api.units import Resources
from poolkeeper.backends.kubernetes.pods import Pod
from poolkeeper.backends.kubernetes.spot_shortage import SpotShortage
from poolkeeper.backends.kubernetes.try_spec import Capacity, TrySpec
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef, JobSnapshot
from poolkeeper.planning.observation import Observation, whole_nodes
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.packing import Packing
from poolkeeper.planning.placement import is_fragmented
from poolkeeper.planning.slices import Slice

_CAPACITIES: tuple[Capacity, ...] = ("Spot", "Dedicated")


class BookedTry(NamedTuple):
    """Holds a try that takes up room in the budget, whether or not its pod exists yet."""

    try_spec: TrySpec
    # None until the pod has been created.
    pod: Pod | None

    @property
    def finds_no_node(self) -> bool:
        return bool(self.pod and self.pod.finds_no_node)

    @property
    def has_node(self) -> bool:
        return bool(self.pod and self.pod.node)


class PodBudget:
    """Tracks which slices of a pool's budget are open, which tries are booked in them, and whether spot is short."""

    def __init__(self, pool: Pool, pace: Pace) -> None:
        self._pool = pool
        # The slices that admit tasks, by number, with the capacity that their next pods get.
        self.open: dict[int, Capacity] = {}
        self._tries: Sequence[BookedTry] = ()
        self._slices: dict[int, Slice] = {}
        self.shortage = SpotShortage(pace.boot)

    def book(self, tries: Sequence[BookedTry], snapshots: Mapping[JobRef, JobSnapshot], now: float) -> None:
        """Replaces all bookings with those of `tries`."""
        self._tries = tries
        self._slices = {}
        for try_spec, pod in tries:
            began = now
            if pod:
                began = pod.started or pod.created
            ends = math.inf if try_spec.expected_seconds is None else began + try_spec.expected_seconds
            self._slice(try_spec.slice).book(
                snapshots[try_spec.job], try_spec.task, try_spec.attempt, try_spec.request, ends
            )
        self._record_spot_shortage(now)

    def _record_spot_shortage(self, now: float) -> None:
        if not self.open:
            self.shortage.seen_at = None
        # With WhenShort, the user's fallbackAfter says how long a pod waits.
        may_wait = self._pool.spec.spot.fallback != "WhenShort"
        on_spot = (pod for try_spec, pod in self._tries if pod and try_spec.capacity == "Spot")
        self.shortage.record(on_spot, may_wait, now)

    def _slice(self, number: int) -> Slice:
        if number not in self._slices:
            self._slices[number] = Slice(number, self._pool.node)
        return self._slices[number]

    def resize(self, spot: int, dedicated: int) -> bool:
        """Opens this many spot and dedicated slices, and returns whether anything changed.

        Slices that run something stay open, and keep their capacity if they can.
        """
        limit = self._pool.spec.node_limit
        before = self.open
        cpu_by_slice = {capacity: dict.fromkeys(range(limit), 0) for capacity in _CAPACITIES}
        for booked in self._tries:
            if booked.try_spec.slice < limit and not booked.finds_no_node:
                cpu_by_slice[booked.try_spec.capacity][booked.try_spec.slice] += booked.try_spec.request.cpu
        on_spot = cpu_by_slice["Spot"]
        on_dedicated = cpu_by_slice["Dedicated"]
        by_dedicated = sorted(range(limit), key=lambda n: (-on_dedicated[n], on_spot[n], before.get(n) != "Dedicated"))
        by_spot = sorted(by_dedicated[dedicated:], key=lambda n: (-on_spot[n], before.get(n) != "Spot", n))
        self.open = dict.fromkeys(by_dedicated[:dedicated], "Dedicated")
        self.open.update(dict.fromkeys(by_spot[:spot], "Spot"))
        return self.open != before

    def _open_count(self, capacity: Capacity) -> int:
        return sum(opened == capacity for opened in self.open.values())

    def holds_all(self) -> bool:
        """Whether the open slices together have room for every try, wherever each is booked."""
        for capacity in _CAPACITIES:
            requested = Resources()
            for booked in self._tries:
                if booked.try_spec.capacity == capacity:
                    requested = requested.plus(booked.try_spec.request)
            opened = self._open_count(capacity)
            if any(need > have * opened for need, have in zip(requested, self._pool.node, strict=True)):
                return False
        return True

    def slices_in_order(self, try_spot_again_after: float, now: float) -> list[Slice]:
        """Returns the open slices in the order in which to fill them: spot first, unless spot is short.

        Only a pod can show that spot is back, so spot goes first again after `try_spot_again_after` seconds.
        """
        short_at = self.shortage.seen_at
        is_short = short_at is not None and now - short_at < try_spot_again_after
        first = "Dedicated" if is_short else "Spot"
        return [self._slice(n) for n in sorted(self.open, key=lambda n: (self.open[n] != first, n))]

    def dedicated_tries(self) -> Counter[JobRef]:
        return Counter(booked.try_spec.job for booked in self._tries if booked.try_spec.capacity == "Dedicated")

    def observe(self, snapshots: Iterable[JobSnapshot]) -> Observation:
        to_spot = self._changing_over("Dedicated", "Spot")
        to_dedicated = self._changing_over("Spot", "Dedicated")
        spot, spot_missing = self._count("Spot", leaving=to_dedicated, arriving=to_spot)
        dedicated, _ = self._count("Dedicated", leaving=to_spot, arriving=to_dedicated)
        requested = Resources()
        for booked in self._tries:
            if not booked.finds_no_node:
                requested = requested.plus(booked.try_spec.request)
        slices = [self._slice(number) for number in self.open]
        return Observation(
            packing=Packing(self._pool.node),
            nodes=PoolNodes(spot=spot, dedicated=dedicated),
            busy_draining=spot.draining + dedicated.draining,
            booked=requested,
            fragmented=is_fragmented(snapshots, slices),
            spot_missing=spot_missing,
            usual_spot_wait=self.shortage.usual_wait,
            dedicated_tasks_by_job=Counter(try_spec.job.uid for try_spec in self._with_node("Dedicated")),
        )

    def _count(self, capacity: Capacity, leaving: int, arriving: int) -> tuple[NodeCounts, int]:
        """Returns the counts of nodes of this capacity, and how many nodes are missing.

        `leaving` and `arriving` are the slices that are changing over from this capacity, and to it.
        In a shortage, a slice counts as usable only as far as its pods have found nodes.
        """
        opened = self._open_count(capacity)
        closed = {try_spec.slice for try_spec in self._with_node(capacity)} - self.open.keys()
        draining = len(closed) + leaving
        if capacity == "Spot":
            is_short = self.shortage.seen_at is not None
        else:
            is_short = any(booked.finds_no_node for booked in self._tries if booked.try_spec.capacity == capacity)
        if not is_short:
            return NodeCounts(usable=opened - arriving, draining=draining), 0
        usable = min(opened, self._nodes_in_use(capacity))
        return NodeCounts(usable=usable, draining=draining), max(1, opened - usable)

    def _changing_over(self, old: Capacity, new: Capacity) -> int:
        """Returns how many slices are open for the new capacity, but still run pods of the old one instead."""
        if not self._open_count(new):
            return 0
        beyond_own_slices = self._nodes_in_use(old) - self._open_count(old)
        return max(0, min(beyond_own_slices, self._open_count(new) - self._nodes_in_use(new)))

    def _nodes_in_use(self, capacity: Capacity) -> int:
        """Returns how many nodes the pods of this capacity fill, in the open slices."""
        packing = Packing(self._pool.node)
        in_open_slices = (try_spec for try_spec in self._with_node(capacity) if try_spec.slice in self.open)
        return whole_nodes(sum(packing.nodes_for(try_spec.request, 1) for try_spec in in_open_slices))

    def _with_node(self, capacity: Capacity) -> list[TrySpec]:
        return [booked.try_spec for booked in self._tries if booked.has_node and booked.try_spec.capacity == capacity]
