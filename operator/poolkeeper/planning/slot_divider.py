"""Divides the slots of one job among its pools.

Slots that work stay where they are, unless a cheaper source turns out to have room. Free slots go to the cheapest
source that is not known to be short. Each short source is probed: it is asked for one node more than it gives, which
shows when the shortage is over. What is still left goes to dedicated nodes, as far as the deadline or a pool's
`WhenShort` says.

A pool gets a slot only after another pool has released it: both its task, and its request for a node.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from poolkeeper.jobs.ledger import PoolUsage
from poolkeeper.jobs.snapshot import JobSnapshot, PlannedSlots
from poolkeeper.planning import buying, spot_odds, tuning
from poolkeeper.planning.deadlines import Demand, NodeLimits
from poolkeeper.planning.fallback import Timer
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.run_times import typical_seconds
from poolkeeper.planning.slot_sources import PoolView, SlotSource

# A function from what the job's pools could give, in slots, to what deadlines need of this job.
DeadlineDemand = Callable[[NodeLimits], Demand]
# With WhenShort, no deadline says whether a node can be spared. So a job with fewer nodes probes only now and then.
_NODES_FOR_CONSTANT_PROBE = 4


class WorkingSlots(NamedTuple):
    """The slots that a pool is expected to fill. A slot that only probes for the end of a shortage doesn't count."""

    spot: int
    dedicated: int


class SlotDivider:
    """Keeps track, between plans, of how many slots one job has in each of its pools, and moves them."""

    def __init__(self, names: Sequence[str], pace: Pace) -> None:
        self._names = names
        self._pace = pace
        # By the name of each usable pool: its spot source, if it has one, and then its dedicated source.
        self._sources: dict[str, list[SlotSource]] = {}
        self._slots = dict.fromkeys(names, 0)
        # The slots for which each pool may still be asking for nodes.
        self._requested = dict.fromkeys(names, 0)
        # The pools that have been neither seen nor ruled out. The first division waits for them, briefly.
        self._not_yet_seen = set(names)
        self._waiting_for_pools = Timer()
        # The pools that lacked nodes when they were ruled out, and have given none since.
        self._lacked_nodes: set[str] = set()
        # This timer runs while the job has slots that no ordinary source can fill.
        self._exhausted = Timer()
        self._last_seen: dict[str, object] = {}
        self._has_changed = True
        self._divided_at = -math.inf

    @property
    def has_slots(self) -> bool:
        return any(self._slots.values()) or any(self._requested.values())

    @property
    def may_use_dedicated(self) -> bool:
        return any(sources[0].view.pool.spec.dedicated_limit for sources in self._sources.values())

    def working_in(self, name: str) -> WorkingSlots:
        spot = dedicated = 0
        for source in self._sources.get(name, ()):
            if source.is_spot:
                spot = min(source.goal, source.can_give)
            else:
                dedicated = min(source.goal, source.can_give)
        return WorkingSlots(spot, dedicated)

    def dedicated_slots_in(self, name: str) -> float:
        """Return the dedicated slots that the pool could give, as far as is known."""
        sources = self._sources.get(name)
        if not sources or sources[-1].view.is_too_dear:
            return math.inf
        return sources[-1].can_give

    def is_due(self, now: float) -> bool:
        """Whether to divide again. Each pass of each pool asks, but once a poll is enough unless a pool has changed."""
        return self._has_changed or now - self._divided_at >= 0.9 * self._pace.poll

    def observe(self, name: str, view: PoolView, held: int) -> None:
        """Record the latest view of a pool. `held` is how many of the job's tasks the pool holds."""
        fingerprint = (view[1:], id(view.pool.spec), held)
        self._has_changed |= self._last_seen.get(name) != fingerprint
        self._last_seen[name] = fingerprint
        self._not_yet_seen.discard(name)
        spot_flags = [True, False] if view.pool.spec.on_spot else [False]
        if [source.is_spot for source in self._sources.get(name, ())] != spot_flags:
            self._add_sources(name, view, held)
        for source in self._sources[name]:
            source.view = view
        if self._sources[name][0].supply.usable:
            self._lacked_nodes.discard(name)

    def _add_sources(self, name: str, view: PoolView, held: int) -> None:
        """The pool goes on with the slots that it has, as it must after a restart."""
        slots = _slots_in_use(view, held)
        self._slots[name] = self._requested[name] = slots
        if view.pool.spec.on_spot:
            dedicated = min(slots, view.dedicated.expected)
            spot = slots - dedicated
            self._sources[name] = [
                SlotSource(view, is_spot=True, goal=spot, given=spot),
                SlotSource(view, is_spot=False, goal=dedicated, given=dedicated),
            ]
        else:
            self._sources[name] = [SlotSource(view, is_spot=False, goal=slots, given=slots)]

    def rule_out(self, name: str) -> None:
        """Stop using a pool that is missing, broken, or can't run the job."""
        self._has_changed |= name in self._not_yet_seen or self._last_seen.pop(name, None) is not None
        self._not_yet_seen.discard(name)
        if self.lacks_nodes_in(name):
            self._lacked_nodes.add(name)
        self._sources.pop(name, None)
        self._slots[name] = self._requested[name] = 0

    def record_applied(self, name: str, slots: int) -> None:
        """Record that the pool asks for no more nodes than these slots need."""
        before = self._requested[name]
        self._requested[name] = max(slots, self._slots[name])
        self._has_changed |= before != self._requested[name]

    def is_short(self, name: str) -> bool:
        return name in self._sources and self._sources[name][0].ceiling is not None

    def lacks_nodes_in(self, name: str) -> bool:
        """Whether the pool could not get nodes when the job last asked. One that other jobs fill lacks none."""
        return name in self._lacked_nodes or (name in self._sources and self._sources[name][0].lacks_nodes)

    def divide(
        self,
        snapshot: JobSnapshot,
        usages: Mapping[str, PoolUsage],
        has_deadline: bool,
        held: Mapping[str, int],
        demand_of: DeadlineDemand,
        now: float,
    ) -> dict[str, PlannedSlots]:
        """Return the job's slots in each pool. `held` is how many of its tasks each pool holds."""
        self._has_changed = False
        self._divided_at = now
        sources = [source for name in self._names for source in self._sources.get(name, ())]
        in_use = dict(held)
        for name, tasks in held.items():
            if name in self._sources:
                in_use[name] = _slots_in_use(self._sources[name][0].view, tasks)
        # Slots that stay empty come on top, or their pool would take the place of one that has tasks to start.
        empty = sum(self._empty_slots_in(name, in_use[name]) for name in self._sources)
        limit = snapshot.slots if snapshot.slots < snapshot.unfinished else snapshot.max_running
        max_running = int(min(limit, sum(in_use.values()) + empty + len(snapshot.ready)))
        # Tasks in pools that can't be used any more still count against `max_running`.
        stranded = sum(slots for name, slots in in_use.items() if name not in self._sources)
        for source in sources:
            source.track_shortage(self._pace, now)
        for name, pool_sources in self._sources.items():
            buying.count_held(pool_sources, held[name])
        affordable: Mapping[str, int] = {}
        if sources and (not self._not_yet_seen or self._waiting_for_pools.held(True, self._pace.reaction, now)):
            self._weigh_losses(snapshot, usages, sources)
            ordinary, reserves = buying.by_role(sources, has_deadline)
            demand = demand_of(self._limits(snapshot, list(ordinary), reserves, now))
            if demand.needs_every_node:
                demand = demand._replace(nodes=demand.nodes + empty)
            room = sum(pool_sources[0].view.room for pool_sources in self._sources.values())
            self._set_goals(ordinary, reserves, demand, min(max(0, max_running - stranded), room), now)
            affordable = buying.divide_by_pool(reserves, demand.affordable)
        planned = self._hand_out(max_running, in_use)
        for name, tasks in affordable.items():
            planned[name] = planned[name]._replace(affordable_dedicated=tasks)
        return _with_rounds(planned, snapshot, in_use)

    def _empty_slots_in(self, name: str, in_use: int) -> int:
        return max(0, min(self._sources[name][0].view.empty_slots, self._slots[name] - in_use))

    def _set_goals(
        self,
        ordinary: Mapping[SlotSource, float],
        reserves: Sequence[SlotSource],
        demand: Demand,
        max_running: int,
        now: float,
    ) -> None:
        """Set each source's goal. `ordinary` has the price of each source, the cheapest first."""
        free, spot_left = _fill_ordinary(list(ordinary), max_running, demand.spot)
        to_probe = [
            source
            for source in ordinary
            if source.goal < source.room and (spot_left >= 1 or not source.is_spot) and not source.view.is_probed
        ]
        to_probe.sort(key=lambda source: source.short_at)
        # Only asking shows when a shortage is over, so dedicated nodes leave room for a probe.
        probe_slots = min((source.view.per_node for source in to_probe), default=0)
        can_spare_a_node = not demand.needs_every_node and self._may_probe(to_probe, reserves, max_running, now)
        buyable = free - probe_slots if can_spare_a_node else free
        lacking = demand.nodes - (max_running - free)
        self._exhausted.held(free > 0, 0, now)
        unmet = demand._replace(nodes=lacking)
        free -= buying.buy(reserves, list(ordinary), unmet, max(0, buyable), self._exhausted.lasted(now))
        for source in to_probe:
            room = source.view.room - sum(sibling.goal for sibling in self._sources[source.view.pool.name])
            more = max(0, min(free, source.view.per_node, source.room - source.goal, room))
            source.goal += more
            free -= more
        self._move_to_cheaper(ordinary, spot_left, now)

    def _may_probe(
        self, to_probe: Sequence[SlotSource], reserves: Sequence[SlotSource], max_running: int, now: float
    ) -> bool:
        """Whether the job has enough nodes to leave one unbought. `to_probe` begins with the longest untried."""
        if not to_probe:
            return False
        nodes = max_running / min(source.view.per_node for source in to_probe)
        is_due = now - to_probe[0].short_at > tuning.RETRY_BOOTS * self._pace.boot
        buys_when_short = any(map(buying.buys_when_short, reserves))
        return nodes >= (_NODES_FOR_CONSTANT_PROBE if buys_when_short and not is_due else 2)

    def _weigh_losses(
        self, snapshot: JobSnapshot, usages: Mapping[str, PoolUsage], sources: Sequence[SlotSource]
    ) -> None:
        seconds = typical_seconds(snapshot) or self._pace.wave
        for source in sources:
            pool = source.view.pool
            if source.is_spot and pool.name in usages:
                slots = max(1, min(snapshot.max_running, source.view.size))
                boot = self._pace.boot_in(pool.status)
                source.waste = spot_odds.waste(usages[pool.name], slots * max(seconds, boot), boot)

    def _limits(
        self, snapshot: JobSnapshot, ordinary: Sequence[SlotSource], reserves: Sequence[SlotSource], now: float
    ) -> NodeLimits:
        pace = self._pace
        views = [sources[0].view for sources in self._sources.values()]
        for_deadlines = [source for source in reserves if not buying.buys_when_short(source)]
        size = sum(view.size for view in views)
        ordinary_slots = min(size, sum(source.can_give_in_all for source in ordinary))
        when_short_slots = sum(source.can_give_in_all for source in reserves if source not in for_deadlines)
        boot = max(pace.boot_in(view.pool.status) for view in views)
        return NodeLimits(
            per_node=1,
            nodes=size,
            dedicated=sum(source.can_give_in_all for source in (*ordinary, *for_deadlines) if not source.is_spot),
            bought=sum(source.goal for source in for_deadlines),
            available=min(size, ordinary_slots + sum(source.can_give_in_all for source in reserves)),
            available_without_buying=min(size, ordinary_slots + when_short_slots),
            may_buy=bool(for_deadlines),
            spot_price=min(
                (spot_odds.spot_price(source.view.pool.spec) for source in ordinary if source.is_spot), default=0
            ),
            reaction=pace.resize_patience + 2 * pace.reaction,
            boot=boot,
            start_up=0 if snapshot.running else boot,
            wave_seconds=min((view.wave_seconds for view in views if view.wave_seconds), default=None),
            short_for=self._exhausted.lasted(now),
            probe_nodes=min(view.per_node for view in views),
        )

    def _move_to_cheaper(self, prices: Mapping[SlotSource, float], spot_left: float, now: float) -> None:
        """Move slots from dearer sources to cheaper ones."""
        ordered = list(prices)
        for position, source in enumerate(ordered):
            donors = [donor for donor in ordered[position + 1 :] if donor.goal]
            if source.is_spot:
                dear_enough = (donor for donor in donors if prices[source] < tuning.WORTH_A_MOVE * prices[donor])
                donors = [donor for donor in dear_enough if donor.is_spot or spot_left >= 1]
            wanted = self._slots_to_move_to(source, now)
            for donor in reversed(donors):
                moved = max(0, min(wanted, donor.goal, source.room - source.goal))
                source.goal += moved
                donor.goal -= moved
                wanted -= moved

    def _slots_to_move_to(self, source: SlotSource, now: float) -> int:
        """Probe a cheaper source with one node, and move the other slots only once that node is usable."""
        if source.ceiling is not None:
            is_due = now - source.short_at > tuning.RETRY_BOOTS * self._pace.boot and source.goal <= source.ceiling
            return source.view.per_node if is_due else 0
        if source.goal or not source.view.pool.traits.boots:
            return source.room if source.supply.usable >= source.goal else 0
        return source.view.per_node

    def _hand_out(self, max_running: int, in_use: Mapping[str, int]) -> dict[str, PlannedSlots]:
        """Give each pool the slots of its goals, as far as the other pools have released them."""
        for name, sources in self._sources.items():
            self._slots[name] = min(self._slots[name], _slots_wanted(sources))
        committed = {name: max(self._slots[name], self._requested[name], in_use[name]) for name in self._names}
        free = max(0, max_running - sum(committed.values()))
        planned = dict.fromkeys(self._names, PlannedSlots())
        for name in self._names:
            if name not in self._sources:
                continue
            slots = min(_slots_wanted(self._sources[name]), committed[name] + free)
            free -= max(0, slots - committed[name])
            self._slots[name] = slots
            self._requested[name] = max(self._requested[name], slots)
            planned[name] = _planned_slots(self._sources[name], slots)
        return planned


def _slots_in_use(view: PoolView, held: int) -> int:
    return held if view.slots_taken is None else min(held, view.slots_taken)


def _with_rounds(
    planned: Mapping[str, PlannedSlots], snapshot: JobSnapshot, in_use: Mapping[str, int]
) -> dict[str, PlannedSlots]:
    """Say how many tasks each slot may queue: an even share, as far as that leaves a task for every free slot."""
    even_share = math.ceil(snapshot.unfinished / max(1, sum(slots.total for slots in planned.values())))
    free = {name: max(0, slots.total - in_use[name]) for name, slots in planned.items()}
    spare_tasks = max(0, len(snapshot.ready) - sum(free.values()))
    with_rounds = dict(planned)
    for name, slots in planned.items():
        rounds = even_share
        if 0 < free[name] < sum(free.values()):
            rounds = min(rounds, 1 + spare_tasks // free[name])
        if slots.total:
            with_rounds[name] = slots._replace(rounds=rounds)
    return with_rounds


def _fill_ordinary(sources: Sequence[SlotSource], max_running: int, max_spot: float) -> tuple[int, float]:
    """Cut the goals to the limits, and give the free slots to the cheapest sources.

    Returns how many slots are still free, and how many more may go on spot.
    """
    for source in sources:
        source.goal = min(source.goal, source.can_give)
    _trim([source for source in sources if source.is_spot], max_spot)
    _trim(sources, max_running)
    spot_left = max_spot - sum(source.goal for source in sources if source.is_spot)
    free = max_running - sum(source.goal for source in sources)
    for source in sources:
        more = min(free, source.can_give - source.goal)
        if source.is_spot:
            more = int(min(more, spot_left))
            spot_left -= more
        source.goal += more
        free -= more
    return free, spot_left


def _trim(sources: Sequence[SlotSource], max_slots: float) -> None:
    """Lower the goals to `max_slots` in all. Idle slots go before busy ones, and the dearest go first."""
    excess = sum(source.goal for source in sources) - int(min(max_slots, 1e12))
    for keeps_busy in (True, False):
        for source in reversed(sources):
            kept = source.supply.busy if keeps_busy else 0
            removed = max(0, min(excess, source.goal - kept))
            source.goal -= removed
            excess -= removed


def _slots_wanted(sources: Sequence[SlotSource]) -> int:
    """Where spot and dedicated nodes share a queue, tasks on the nodes that are to go must not keep the others idle."""
    slots = 0
    for source in sources:
        busy = source.supply.busy if _has_other_goal(sources, source) else 0
        slots += max(source.goal, busy)
    # Slots beyond the pool's size could not be filled, and would look like a shortage.
    return min(slots, sources[0].view.size)


def _has_other_goal(sources: Sequence[SlotSource], source: SlotSource) -> bool:
    return any(other.goal for other in sources if other is not source)


def _planned_slots(sources: Sequence[SlotSource], slots: int) -> PlannedSlots:
    """Split one pool's slots between its sources, and set each source's `given`."""
    spare = slots - sum(source.supply.busy for source in sources)
    slots_by_is_spot = {}
    # A source that waits for a node goes first, or its request would be withdrawn and made anew.
    for source in sorted(sources, key=lambda source: source.given <= source.supply.busy):
        more = max(0, min(spare, source.goal - source.supply.busy))
        source.given = min(source.goal, source.supply.busy + more)
        spare -= more
        # A source that is alone in its pool gives up each node as its task ends. Otherwise the cloud would drain
        # another node, and leave this one idle.
        follows_tasks = source.goal and not _has_other_goal(sources, source)
        busy = source.supply.busy if follows_tasks else 0
        slots_by_is_spot[source.is_spot] = max(source.given, busy)
    return PlannedSlots(slots, slots_by_is_spot.get(True, 0), slots_by_is_spot[False])
