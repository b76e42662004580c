"""Divides the slots of one job among its pools.

Slots that work stay where they are, unless a cheaper source turns out to have room. Free slots go to the cheapest
source that is not known to be short. Each short one is asked for one node more than it gives, which shows when that is
over. What is still left goes to dedicated nodes, as far as the deadline or a pool's `WhenShort` says.

A pool gets a slot only after another has let go of it: of its task, and of its request for a node.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from poolkeeper.jobs.ledger import PoolUsage
from poolkeeper.jobs.snapshot import JobSnapshot, PlannedSlots
from poolkeeper.planning import spot_odds, tuning
from poolkeeper.planning.deadlines import Demand, NodeLimits
from poolkeeper.planning.fallback import Timer
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.run_times import typical_seconds
from poolkeeper.planning.slot_sources import PoolView, SlotSource, in_order

# From what the job's pools could give, in slots, to what deadlines need of this job.
DeadlineDemand = Callable[[NodeLimits], Demand]


class WorkingSlots(NamedTuple):
    """Those that a pool is expected to fill. A slot that only asks whether a shortage is over doesn't count."""

    spot: int
    dedicated: int


class SlotDivider:
    def __init__(self, names: Sequence[str], pace: Pace) -> None:
        self._names = names
        self._pace = pace
        # Of the pools that can be used, by name: spot, if it has any, and dedicated.
        self._sources: dict[str, list[SlotSource]] = {}
        self._slots = dict.fromkeys(names, 0)
        # The slots for which each pool may still be asking for nodes.
        self._asked = dict.fromkeys(names, 0)
        # The pools that have been neither seen nor ruled out. They are waited for, briefly.
        self._unheard = set(names)
        self._waiting = Timer()
        # Runs while the job has slots that no ordinary source can fill.
        self._exhausted = Timer()
        self._last_seen: dict[str, object] = {}
        self._has_news = True
        self._divided_at = -math.inf

    @property
    def has_slots(self) -> bool:
        return any(self._slots.values()) or any(self._asked.values())

    def working_in(self, name: str) -> WorkingSlots:
        spot = dedicated = 0
        for source in self._sources.get(name, ()):
            if source.is_spot:
                spot = min(source.goal, source.can_give)
            else:
                dedicated = min(source.goal, source.can_give)
        return WorkingSlots(spot, dedicated)

    def is_due(self, now: float) -> bool:
        """Each of the job's pools asks in every pass. Unless one has news, once a poll is enough."""
        return self._has_news or now - self._divided_at >= 0.9 * self._pace.poll

    def see(self, name: str, view: PoolView, held: int) -> None:
        """`held` is how many tasks the pool holds."""
        news = (view[1:], id(view.pool.spec), held)
        self._has_news |= self._last_seen.get(name) != news
        self._last_seen[name] = news
        self._unheard.discard(name)
        capacities = [True, False] if view.pool.spec.on_spot else [False]
        sources = self._sources.get(name, [])
        if [each.is_spot for each in sources] != capacities:
            sources = self._sources[name] = [SlotSource(view, is_spot) for is_spot in capacities]
            # As after a restart: it goes on with what it has.
            slots = self._slots[name] = self._asked[name] = _taken(view, held)
            sources[-1].goal = sources[-1].given = min(slots, view.dedicated.expected)
            sources[0].goal = sources[0].given = slots - (sources[-1].given if len(sources) > 1 else 0)
        for source in sources:
            source.view = view

    def rule_out(self, name: str) -> None:
        """The pool is missing, broken, or can't run the job."""
        self._has_news |= name in self._unheard or self._last_seen.pop(name, None) is not None
        self._unheard.discard(name)
        self._sources.pop(name, None)
        self._slots[name] = self._asked[name] = 0

    def record_applied(self, name: str, slots: int) -> None:
        """The pool asks for no more nodes than these slots need."""
        asked, self._asked[name] = self._asked[name], max(slots, self._slots[name])
        self._has_news |= asked != self._asked[name]

    def is_short(self, name: str) -> bool:
        return name in self._sources and self._sources[name][0].ceiling is not None

    def divide(
        self,
        whole: JobSnapshot,
        parts: Mapping[str, PoolUsage],
        has_deadline: bool,
        held: Mapping[str, int],
        demand_of: DeadlineDemand,
        now: float,
    ) -> dict[str, PlannedSlots]:
        """`held` is how many tasks each pool holds."""
        self._has_news, self._divided_at = False, now
        sources = [source for name in self._names for source in self._sources.get(name, ())]
        taken = {
            name: _taken(self._sources[name][0].view, tasks) if name in self._sources else tasks
            for name, tasks in held.items()
        }
        max_running = min(whole.slots, sum(taken.values()) + len(whole.ready))
        stranded = sum(slots for name, slots in taken.items() if name not in self._sources)
        for source in sources:
            source.follow(self._pace, now)
        if sources and (not self._unheard or self._waiting.held(True, self._pace.reaction, now)):
            self._weigh_losses(whole, parts, sources)
            ordinary, reserves = _by_role(sources, has_deadline)
            demand = demand_of(self._limits(whole, list(ordinary), reserves, now))
            room = sum(each[0].view.room for each in self._sources.values())
            self._set_goals(ordinary, reserves, demand, min(max(0, max_running - stranded), room), now)
        planned = self._hand_out(max_running, taken)
        rounds = math.ceil(whole.unfinished / max(1, sum(slots.total for slots in planned.values())))
        return {name: slots._replace(rounds=rounds) if slots.total else slots for name, slots in planned.items()}

    def _set_goals(
        self,
        ordinary: Mapping[SlotSource, float],
        reserves: Sequence[SlotSource],
        demand: Demand,
        max_running: int,
        now: float,
    ) -> None:
        for source in ordinary:
            source.goal = min(source.goal, source.can_give)
        _trim([each for each in ordinary if each.is_spot], demand.spot)
        _trim(list(ordinary), max_running)
        spot_left = demand.spot - sum(each.goal for each in ordinary if each.is_spot)
        free = max_running - sum(each.goal for each in ordinary)
        for source in ordinary:
            more = int(min(free, source.can_give - source.goal, spot_left if source.is_spot else math.inf))
            source.goal, free = source.goal + more, free - more
            spot_left -= more if source.is_spot else 0
        short = [each for each in ordinary if each.goal < each.room and (spot_left >= 1 or not each.is_spot)]
        short = sorted((each for each in short if not each.view.is_asked), key=lambda each: each.short_at)
        # Only asking shows when a shortage is over, so dedicated nodes leave room for that.
        for_asking = min((each.view.per_node for each in short), default=0)
        can_spare_a_node = max_running >= 2 * for_asking and not demand.needs_every_node
        buyable = free - for_asking if can_spare_a_node else free
        free -= self._buy(reserves, demand.nodes - (max_running - free), max(0, buyable), free > 0, now)
        for source in short:
            room = source.view.room - sum(each.goal for each in self._sources[source.view.pool.name])
            more = max(0, min(free, source.view.per_node, source.room - source.goal, room))
            source.goal, free = source.goal + more, free - more
        self._move_to_cheaper(ordinary, spot_left, now)

    def _weigh_losses(self, whole: JobSnapshot, parts: Mapping[str, PoolUsage], sources: Sequence[SlotSource]) -> None:
        seconds = typical_seconds(whole) or self._pace.wave
        for source in sources:
            pool = source.view.pool
            if source.is_spot and pool.name in parts:
                slots = max(1, min(whole.max_running, source.view.size))
                boot = self._pace.boot_in(pool.status)
                source.waste = spot_odds.waste(parts[pool.name], slots * max(seconds, boot), boot)

    def _limits(
        self, whole: JobSnapshot, ordinary: Sequence[SlotSource], reserves: Sequence[SlotSource], now: float
    ) -> NodeLimits:
        pace = self._pace
        views = [sources[0].view for sources in self._sources.values()]
        for_deadlines = [each for each in reserves if each.view.pool.spec.spot.fallback != "WhenShort"]
        size = sum(view.size for view in views)
        unaided = min(size, sum(each.can_give_in_all for each in ordinary))
        boot = max(pace.boot_in(view.pool.status) for view in views)
        return NodeLimits(
            per_node=1,
            nodes=size,
            dedicated=sum(each.can_give_in_all for each in (*ordinary, *for_deadlines) if not each.is_spot),
            bought=sum(each.goal for each in for_deadlines),
            available=min(size, unaided + sum(each.can_give_in_all for each in reserves)),
            available_unaided=min(size, unaided + sum(e.can_give_in_all for e in reserves if e not in for_deadlines)),
            may_buy=bool(for_deadlines),
            spot_price=min((spot_odds.spot_price(each.view.pool.spec) for each in ordinary if each.is_spot), default=0),
            reaction=pace.resize_patience + 2 * pace.reaction,
            boot=boot,
            start_up=0 if whole.running else boot,
            wave_seconds=min((view.wave_seconds for view in views if view.wave_seconds), default=None),
            short_for=self._exhausted.lasted(now),
            asking=min(view.per_node for view in views),
        )

    def _buy(self, reserves: Sequence[SlotSource], needed: int, most: int, is_exhausted: bool, now: float) -> int:
        """Returns how many slots go to dedicated nodes. `needed` is what the deadline lacks."""
        self._exhausted.held(is_exhausted, 0, now)
        lasted = self._exhausted.lasted(now)
        bought = 0
        for source in reserves:
            spot = source.view.pool.spec.spot
            wanted = needed if spot.fallback != "WhenShort" else most if lasted >= spot.fallback_after else 0
            beside = sum(each.goal for each in self._sources[source.view.pool.name] if each is not source)
            room = min(source.can_give, source.view.room - beside)
            # A node is paid for whole.
            lacking = math.ceil((wanted - bought) / source.view.per_node) * source.view.per_node
            source.goal = max(0, min(lacking, most - bought, room))
            bought += source.goal
        return bought

    def _move_to_cheaper(self, prices: Mapping[SlotSource, float], spot_left: float, now: float) -> None:
        """One node goes ahead, and the rest follow once it has been had."""
        ordered = list(prices)
        for place, source in enumerate(ordered):
            dearer = [each for each in ordered[place + 1 :] if each.goal]
            if source.is_spot:
                cheap_enough = (each for each in dearer if prices[source] < tuning.WORTH_A_MOVE * prices[each])
                dearer = [each for each in cheap_enough if each.is_spot or spot_left >= 1]
            wanted = source.view.per_node
            if source.ceiling is not None:
                is_due = now - source.short_at > tuning.RETRY_BOOTS * self._pace.boot and source.goal <= source.ceiling
                wanted *= is_due
            elif source.goal or not source.view.pool.traits.boots:
                wanted = source.room if source.supply.usable >= source.goal else 0
            for donor in reversed(dearer):
                more = max(0, min(wanted, donor.goal, source.room - source.goal))
                source.goal, donor.goal, wanted = source.goal + more, donor.goal - more, wanted - more

    def _hand_out(self, max_running: int, taken: Mapping[str, int]) -> dict[str, PlannedSlots]:
        for name, sources in self._sources.items():
            self._slots[name] = min(self._slots[name], _slots_wanted(sources))
        committed = {name: max(self._slots[name], self._asked[name], taken[name]) for name in self._names}
        free, planned = max(0, max_running - sum(committed.values())), dict.fromkeys(self._names, PlannedSlots())
        for name in filter(self._sources.__contains__, self._names):
            slots = self._slots[name] = min(_slots_wanted(self._sources[name]), committed[name] + free)
            free, self._asked[name] = free - max(0, slots - committed[name]), max(self._asked[name], slots)
            planned[name] = _planned_slots(self._sources[name], slots)
        return planned


def _taken(view: PoolView, held: int) -> int:
    return held if view.slots_taken is None else min(held, view.slots_taken)


def _by_role(sources: Sequence[SlotSource], has_deadline: bool) -> tuple[dict[SlotSource, float], list[SlotSource]]:
    """Those that take any slot that they can, with their prices, and the dedicated ones that are held in reserve."""
    stand_ins = [each for each in sources if not each.is_spot and each.view.pool.spec.on_spot]
    ordinary = in_order([each for each in sources if each not in stand_ins])
    first_spot = next((place for place, each in enumerate(ordinary) if each.is_spot), len(ordinary))
    behind_spot = [each for each in list(ordinary)[first_spot:] if not each.is_spot and each.view.pool.traits.boots]
    reserves = [each for each in sources if each in stand_ins or (has_deadline and each in behind_spot)]
    reserves = [each for each in reserves if each.view.pool.spec.dedicated_limit or each.goal]
    prices = in_order(reserves)
    # Where the price is the same, a job leaves later jobs the pools that they need, and otherwise stays where it is.
    reserves.sort(key=lambda each: (prices[each], round(4 * each.view.needed_later), not each.goal))
    return {each: price for each, price in ordinary.items() if each not in prices}, reserves


def _trim(sources: Sequence[SlotSource], most: float) -> None:
    """Idle slots go first, and the dearest first."""
    excess = sum(each.goal for each in sources) - int(min(most, 1e12))
    for keeps_busy in (True, False):
        for source in reversed(sources):
            less = max(0, min(excess, source.goal - (source.supply.busy if keeps_busy else 0)))
            source.goal, excess = source.goal - less, excess - less


def _slots_wanted(sources: Iterable[SlotSource]) -> int:
    """Where both capacities share a queue, tasks on the nodes that are to go must not keep the others idle."""
    sources = list(sources)
    return sum(
        max(each.goal, each.supply.busy if any(o.goal for o in sources if o is not each) else 0) for each in sources
    )


def _planned_slots(sources: Sequence[SlotSource], slots: int) -> PlannedSlots:
    spare = slots - sum(each.supply.busy for each in sources)
    nodes_for = {}
    for source in sources:
        more = max(0, min(spare, source.goal - source.supply.busy))
        source.given, spare = min(source.goal, source.supply.busy + more), spare - more
        # Alone in its pool, it gives up each node as its task ends. A cloud would drain another and leave that idle.
        follows_tasks = source.goal and not any(each.goal for each in sources if each is not source)
        nodes_for[source.is_spot] = max(source.given, source.supply.busy if follows_tasks else 0)
    return PlannedSlots(slots, nodes_for.get(True, 0), nodes_for[False])
