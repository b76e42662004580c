"""Where a job with several pools can get slots. A source is the spot or the dedicated nodes of one pool."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poolkeeper.api.pool_status import NodeCounts
from poolkeeper.api.units import UNLIMITED
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning import tuning
from poolkeeper.planning.fallback import Timer
from poolkeeper.planning.observation import Observation, least_on_dedicated, round_down, whole_nodes
from poolkeeper.planning.pace import Pace


class Supply(NamedTuple):
    """The slots that a pool's spot nodes, or its dedicated nodes, hold for one job."""

    # The slots that run the job's tasks or could, with and without the nodes that boot.
    expected: int
    usable: int
    # The slots that run the job's tasks, on draining nodes too.
    busy: int
    # The slots that work for earlier jobs in the queue.
    ahead: int
    # The pool itself knows that no more nodes will come soon.
    is_short: bool


class PoolView(NamedTuple):
    """One pool as a job sees it, in slots."""

    pool: Pool
    per_node: int
    # The most slots that the pool can have, and how many of them the earlier jobs leave.
    size: int
    room: int
    # The slots that other jobs' running tasks leave free.
    unbooked: int
    spot: Supply
    dedicated: Supply
    # The slots that the job's tasks take. None unless a slot can hold several tasks.
    slots_taken: int | None
    # The slots on the job's nodes that no task can get any more, as at the end of a wave.
    empty_slots: int
    wave_seconds: float | None
    usual_spot_wait: float
    # An earlier job waits for nodes here, and so shows when a shortage is over.
    is_probed: bool
    # The share of the pool that the deadlines of later jobs need.
    needed_later: float
    # The job's cap goes further on the dedicated nodes of its other pools.
    is_too_dear: bool = False
    # The most slots that the job's cap pays for.
    max_spot: float = math.inf
    max_dedicated: float = math.inf


class NodesOfOthers(NamedTuple):
    """The nodes of a pool that other jobs have or need, as one job sees them."""

    # The nodes that earlier jobs ask for, and the spot and dedicated nodes that work for them.
    reserved: float
    spot: float
    dedicated: float
    # The dedicated nodes that all other jobs have ordered.
    ordered: float
    # The share of the pool that the deadlines of later jobs need.
    needed_later: float


def pool_view(
    pool: Pool, seen: Observation, snapshot: JobSnapshot, running: int, others: NodesOfOthers, is_held_up: bool
) -> PoolView:
    """Describe a pool in one job's slots.

    `running` is how many of the job's tasks run there. `is_held_up` says that more nodes won't get its tasks started
    just now.
    """
    packing = seen.packing
    nodes = seen.nodes
    per_node = packing.per_node(snapshot.task.base_request)
    limit = pool.spec.node_limit

    def slots_on(count: float) -> int:
        return max(0, round_down(count * per_node))

    if packing.jobs_share_nodes:
        shares = (booked / size for booked, size in zip(seen.booked, packing.node, strict=True) if 0 < size < UNLIMITED)
        booked_by_others = max(0, slots_on(max(shares, default=0)) - running)
    else:
        booked_by_others = slots_on(nodes.usable - whole_nodes(running / per_node))
    is_full = nodes.usable + nodes.booting >= limit

    def open_to_job(count: int) -> int:
        return running if is_held_up else max(running, count * per_node - booked_by_others)

    def supply(counts: NodeCounts, ahead: float, busy: int, is_short: bool) -> Supply:
        return Supply(
            expected=min(slots_on(counts.usable + counts.booting - ahead), open_to_job(nodes.usable + nodes.booting)),
            usable=min(slots_on(counts.usable - ahead), open_to_job(nodes.usable)),
            busy=busy,
            ahead=slots_on(ahead),
            is_short=is_short or is_held_up or is_full,
        )

    on_dedicated = least_on_dedicated(snapshot, running, seen)
    on_spot = running - on_dedicated
    if seen.dedicated_tasks_by_job is None:
        # Dedicated nodes count as busy first, unless others ordered them.
        dedicated_nodes = nodes.dedicated.usable + nodes.dedicated.draining
        on_dedicated = max(on_dedicated, slots_on(dedicated_nodes - others.ordered))
        on_dedicated = min(on_dedicated, running, slots_on(dedicated_nodes))
        on_spot = min(on_spot, running - on_dedicated)
    return PoolView(
        pool=pool,
        per_node=per_node,
        size=slots_on(limit - seen.foreign_nodes),
        room=slots_on(limit - seen.foreign_nodes - others.reserved),
        unbooked=limit * per_node - booked_by_others,
        spot=supply(nodes.spot, others.spot, on_spot, seen.spot_missing > 0),
        dedicated=supply(nodes.dedicated, others.dedicated, on_dedicated, False),
        slots_taken=seen.slots_by_job.get(snapshot.job.uid),
        empty_slots=seen.empty_slots_by_job.get(snapshot.job.uid, 0),
        wave_seconds=seen.wave_seconds,
        usual_spot_wait=seen.usual_spot_wait,
        is_probed=others.reserved > others.spot + others.dedicated + 1e-9,
        needed_later=others.needed_later,
    )


@dataclass(eq=False)
class SlotSource:
    """The spot nodes or the dedicated nodes of one pool, with what one job has learned of their shortages."""

    view: PoolView
    is_spot: bool
    # The slots that the source should have, and those that it has so far. The rest wait for other pools to free them.
    goal: int = 0
    given: int = 0
    # The slots that the source could give when it last fell short, and when that was. None once it has given more.
    ceiling: int | None = None
    short_at: float = -math.inf
    # The tasks that a dedicated source runs, or will run from its pool's queue.
    held: int = 0
    # The spot time that the job has lost here, over what it has kept.
    waste: float = 0.0
    _unbooked_when_short: int = 0
    # How many separate waits for a node have been in vain since the source last ran a task.
    _waits_in_vain: int = 0
    _lacking: Timer = field(default_factory=Timer)
    _recovered: Timer = field(default_factory=Timer)

    @property
    def supply(self) -> Supply:
        return self.view.spot if self.is_spot else self.view.dedicated

    @property
    def size(self) -> int:
        view = self.view
        supply = self.supply
        paid_for = max(supply.busy, view.max_spot if self.is_spot else view.max_dedicated)
        size = int(min(view.size, supply.ahead + paid_for))
        if self.is_spot:
            return size
        return 0 if view.is_too_dear else min(size, view.pool.spec.dedicated_limit * view.per_node)

    @property
    def room(self) -> int:
        return max(0, min(self.view.room, self.size - self.supply.ahead))

    @property
    def can_give(self) -> int:
        return self.room if self.ceiling is None else min(self.room, self.ceiling)

    @property
    def can_give_in_all(self) -> int:
        """The slots for this job and the earlier jobs together. Nodes that later jobs use will come free."""
        if self.ceiling is None:
            return self.size
        used_by_others = 0 if self.is_spot else self.view.size - self.view.unbooked
        return min(self.size, self.ceiling + max(self.supply.ahead, used_by_others))

    @property
    def lacks_nodes(self) -> bool:
        """Whether the source fell short although other jobs' tasks left room in it."""
        return self.ceiling is not None and self.ceiling < self._unbooked_when_short

    @property
    def price(self) -> float | None:
        """The price of one slot, if the pool has prices."""
        price = self.view.pool.spec.node_price(self.is_spot)
        return None if price is None else price / self.view.per_node

    def track_shortage(self, pace: Pace, now: float) -> None:
        """Set or clear the ceiling. Whatever the cause, a source that doesn't give what it is asked for is short."""
        supply = self.supply
        if supply.busy:
            self._waits_in_vain = 0
        if self._lacking.held(supply.expected < self.given, self._patience(pace), now):
            is_new_wait = now - self.short_at > self._lacking.lasted(now)
            self._waits_in_vain += is_new_wait
            self.ceiling = supply.expected
            self.short_at = now
            self._unbooked_when_short = self.view.unbooked
        elif not self.is_spot and self._may_have_room_again(pace, now):
            self.ceiling = None
        gives_more = self.ceiling is not None and supply.expected >= self.given and supply.expected > self.ceiling
        # A node can seem to boot until the cloud has got round to refusing it.
        is_certain = self.ceiling is not None and supply.busy > self.ceiling
        if self._recovered.held(gives_more, 0 if is_certain else 2 * pace.reaction, now):
            self.ceiling = None

    def _patience(self, pace: Pace) -> float:
        """Return the seconds after which a source that lacks slots counts as short."""
        pool = self.view.pool
        seconds = pace.boot + pace.evaluation if self._may_be_booting else pace.resize_patience
        if pool.traits.boots:
            return seconds
        if not pool.spec.on_spot:
            return pace.reaction
        # A node that is on its way doesn't show, so pods that always left after the same time might never get one.
        seconds *= 1 + self._waits_in_vain
        return max(seconds, self.view.usual_spot_wait) if self.is_spot else seconds

    @property
    def _may_be_booting(self) -> bool:
        pool = self.view.pool
        if pool.traits.boots:
            return not self.supply.is_short
        # A pod finds no node until the cluster's autoscaler has added one, and a stand-in for spot is the last resort.
        return pool.spec.on_spot and not self.is_spot and self.view.unbooked > 0

    def _may_have_room_again(self, pace: Pace, now: float) -> bool:
        """Dedicated nodes are seldom short for long, except where other jobs' tasks fill them."""
        has_waited = now - self.short_at > tuning.RETRY_BOOTS * pace.boot
        return has_waited or self.view.unbooked > self._unbooked_when_short


def cheapest_first(sources: Sequence[SlotSource]) -> dict[SlotSource, float]:
    """Order the sources by price, and return each with its price for work that is not lost.

    `sources` are in the order of the job's list of pools. A source without a price keeps its place behind the source
    before it. Losses reorder only spot sources, among themselves.
    """
    stated = [source.price for source in sources]
    price = min((own_price for own_price in stated if own_price is not None), default=1.0)
    prices = {}
    for source, own_price in zip(sources, stated, strict=True):
        if own_price is not None:
            price = own_price
        prices[source] = price
    ordered = sorted(sources, key=prices.__getitem__)
    for source in sources:
        prices[source] *= 1 + source.waste // tuning.WASTE_STEP * tuning.WASTE_STEP
    spot_sources = iter(sorted((source for source in ordered if source.is_spot), key=prices.__getitem__))
    reordered = (next(spot_sources) if source.is_spot else source for source in ordered)
    return {source: prices[source] for source in reordered}
