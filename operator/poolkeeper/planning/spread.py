"""Divides the lanes of one job among its pools.

Lanes that work stay where they are, unless a cheaper source turns out to have room. Free lanes go to the cheapest
source that is not known to be short. Each short one is asked for one node more than it gives, which shows when that is
over. What is still left goes to dedicated nodes, as far as the deadline or a pool's `WhenShort` says.

A pool gets a lane only after another has let go of it: of its task, and of its request for a node.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from poolkeeper.jobs.offer import Offer, Portion
from poolkeeper.planning import spot_odds
from poolkeeper.planning.fallback import Timer
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.prospects import Forecast, Judgement, Judgements, Means, Need, Prospects, spot_price
from poolkeeper.planning.sources import LaneSource, Outlook, in_order

# Work that runs well moves only to spot that costs less than this share, since a move takes a boot.
_WORTH_A_MOVE = 0.85
# While no lane is free, a cheaper source that was short is tried again after this many boot times.
_RETRY_BOOTS = 5


class Spread:
    def __init__(self, names: Sequence[str], pace: Pace) -> None:
        self._names, self._pace = names, pace
        # Of the pools that can be used, by name: spot, if it has any, and dedicated.
        self._sources: dict[str, list[LaneSource]] = {}
        self._lanes = dict.fromkeys(names, 0)
        # The lanes for which each pool may still be asking for nodes.
        self._asked = dict.fromkeys(names, 0)
        # Those that have been neither seen nor ruled out. They are waited for, briefly.
        self._unheard, self._waiting = set(names), Timer()
        self._exhausted, self._judgements = Timer(), Judgements(pace)
        self._last_seen: dict[str, object] = {}
        self._has_news, self._divided_at = True, -math.inf
        self.forecast: Forecast | None = None

    def is_due(self, now: float) -> bool:
        """Each of the job's pools asks in every pass. Unless one has news, once a poll is enough."""
        return self._has_news or now - self._divided_at >= 0.9 * self._pace.poll

    def see(self, name: str, outlook: Outlook, held: int) -> None:
        """`held` is how many tasks the pool holds."""
        news = (outlook[1:], id(outlook.pool.spec), held)
        self._has_news |= self._last_seen.get(name) != news
        self._last_seen[name] = news
        self._unheard.discard(name)
        capacities = [True, False] if outlook.pool.spec.on_spot else [False]
        sources = self._sources.get(name, [])
        if [each.is_spot for each in sources] != capacities:
            sources = self._sources[name] = [LaneSource(outlook, is_spot) for is_spot in capacities]
            # As after a restart: it goes on with what it has.
            lanes = self._lanes[name] = self._asked[name] = _taken(outlook, held)
            sources[-1].goal = sources[-1].given = min(lanes, outlook.dedicated.expected)
            sources[0].goal = sources[0].given = lanes - (sources[-1].given if len(sources) > 1 else 0)
        for source in sources:
            source.outlook = outlook

    def rule_out(self, name: str) -> None:
        """The pool is missing, broken, or can't run the job."""
        self._has_news |= name in self._unheard or self._last_seen.pop(name, None) is not None
        self._unheard.discard(name)
        self._sources.pop(name, None)
        self._lanes[name] = self._asked[name] = 0

    def settle(self, name: str, lanes: int) -> None:
        """The pool asks for no more nodes than these lanes need."""
        asked, self._asked[name] = self._asked[name], max(lanes, self._lanes[name])
        self._has_news |= asked != self._asked[name]

    def is_short(self, name: str) -> bool:
        return name in self._sources and self._sources[name][0].ceiling is not None

    def divide(self, whole: Offer, held: Mapping[str, int], now: float) -> dict[str, Portion]:
        """`held` is how many tasks each pool holds."""
        self._has_news, self._divided_at = False, now
        sources = [source for name in self._names for source in self._sources.get(name, ())]
        taken = {
            name: _taken(self._sources[name][0].outlook, tasks) if name in self._sources else tasks
            for name, tasks in held.items()
        }
        width = min(whole.lanes, sum(taken.values()) + len(whole.ready))
        stranded = sum(lanes for name, lanes in taken.items() if name not in self._sources)
        for source in sources:
            source.follow(self._pace, now)
        if not self._unheard or self._waiting.held(True, self._pace.reaction, now):
            self._set_goals(whole, sources, max(0, width - stranded), now)
        return self._hand_out(width, taken)

    def _set_goals(self, whole: Offer, sources: Sequence[LaneSource], width: int, now: float) -> None:
        ordinary, reserves = _by_role(self._with_waste(whole, sources), whole.deadline is not None)
        terms = [(id(each.outlook.pool.spec), each.room) for each in sources], any(each.goal for each in reserves)
        judge = partial(self._judge, whole, list(ordinary), reserves, width, now)
        need, self.forecast, _ = self._judgements.of(whole, terms, now, judge)
        for source in ordinary:
            source.goal = min(source.goal, source.can_give)
        _trim([each for each in ordinary if each.is_spot], need.spot)
        _trim(list(ordinary), width)
        spot_left = need.spot - sum(each.goal for each in ordinary if each.is_spot)
        free = width - sum(each.goal for each in ordinary)
        for source in ordinary:
            more = int(min(free, source.can_give - source.goal, spot_left if source.is_spot else math.inf))
            source.goal, free = source.goal + more, free - more
            spot_left -= more if source.is_spot else 0
        short = [each for each in ordinary if each.goal < each.room and (spot_left >= 1 or not each.is_spot)]
        short.sort(key=lambda each: each.short_at)
        # Only asking shows when a shortage is over, so dedicated nodes leave room for that.
        for_asking = min((each.outlook.per_node for each in short), default=0)
        buyable = free - for_asking if width > for_asking else free
        free -= self._buy(reserves, need.nodes - (width - free), max(0, buyable), free > 0, now)
        for source in short:
            more = min(free, source.outlook.per_node, source.room - source.goal)
            source.goal, free = source.goal + more, free - more
        self._move_to_cheaper(ordinary, spot_left, now)

    def _with_waste(self, whole: Offer, sources: Sequence[LaneSource]) -> Sequence[LaneSource]:
        done, parts = whole.durations, whole.usage.parts
        seconds = done.mean if done.tasks else whole.spec.expected_task_duration or self._pace.wave
        for source in (each for each in sources if each.is_spot):
            pool, lanes = source.outlook.pool, max(1, min(whole.width, source.outlook.room))
            boot = self._pace.boot_in(pool.status)
            source.waste = spot_odds.waste(parts.get(pool.name), lanes * max(seconds, boot), boot)
        return sources

    def _judge(
        self, whole: Offer, ordinary: Sequence[LaneSource], reserves: Sequence[LaneSource], width: int, now: float
    ) -> Judgement:
        """In lanes."""
        pace = self._pace
        if whole.deadline is None or not ordinary:
            return Judgement()
        outlooks = {each.outlook.pool.name: each.outlook for each in (*ordinary, *reserves)}
        for_deadlines = [each for each in reserves if each.outlook.pool.spec.spot.fallback != "WhenShort"]
        firm = sum(each.can_give for each in ordinary if not each.is_spot)
        means = Means(
            per_node=1,
            nodes=min(width, sum(each.room for each in outlooks.values())),
            dedicated=firm + sum(each.can_give for each in for_deadlines),
            bought=sum(each.goal for each in for_deadlines),
            spot_price=min((spot_price(each.outlook.pool.spec) for each in ordinary if each.is_spot), default=0),
            reaction=pace.resize_patience + 2 * pace.reaction,
            boot=max(pace.boot_in(each.pool.status) for each in outlooks.values()),
            wave_seconds=min((each.wave_seconds for each in outlooks.values() if each.wave_seconds), default=None),
            short_for=self._exhausted.lasted(now),
        )
        prospects, unaided = Prospects(whole, means, now), min(means.nodes, sum(each.can_give for each in ordinary))
        most = min(means.nodes, unaided + sum(each.can_give for each in reserves))
        forecast = prospects.forecast(whole.deadline, most, unaided, 0 if whole.running else means.boot)
        if not for_deadlines:
            return Judgement(Need(), forecast)
        need = prospects.need(whole.deadline)
        # What can't be bought is still better on spot than nowhere.
        return Judgement(need._replace(spot=max(need.spot, means.nodes - means.dedicated)), forecast)

    def _buy(self, reserves: Sequence[LaneSource], needed: int, most: int, is_exhausted: bool, now: float) -> int:
        """Returns how many lanes go to dedicated nodes. `needed` is what the deadline lacks."""
        self._exhausted.held(is_exhausted, 0, now)
        lasted = self._exhausted.lasted(now)
        bought = 0
        for source in reserves:
            spot = source.outlook.pool.spec.spot
            wanted = needed if spot.fallback != "WhenShort" else most if lasted >= spot.fallback_after else 0
            beside = sum(each.goal for each in self._sources[source.outlook.pool.name] if each is not source)
            is_due = now - source.short_at > _RETRY_BOOTS * self._pace.boot
            room = min(source.room if is_due else source.can_give, source.outlook.room - beside)
            source.goal = max(0, min(min(wanted, most) - bought, room))
            bought += source.goal
        return bought

    def _move_to_cheaper(self, prices: Mapping[LaneSource, float], spot_left: float, now: float) -> None:
        """One node goes ahead, and the rest follow once it has been had."""
        ordered = list(prices)
        for place, source in enumerate(ordered):
            dearer = [each for each in ordered[place + 1 :] if each.goal]
            if source.is_spot:
                cheap_enough = (each for each in dearer if prices[source] < _WORTH_A_MOVE * prices[each])
                dearer = [each for each in cheap_enough if each.is_spot or spot_left >= 1]
            wanted = source.outlook.per_node
            if source.ceiling is not None:
                is_due = now - source.short_at > _RETRY_BOOTS * self._pace.boot and source.goal <= source.ceiling
                wanted *= is_due
            elif source.goal or not source.outlook.pool.traits.boots:
                wanted = source.room if source.supply.usable >= source.goal else 0
            for donor in reversed(dearer):
                more = max(0, min(wanted, donor.goal, source.room - source.goal))
                source.goal, donor.goal, wanted = source.goal + more, donor.goal - more, wanted - more

    def _hand_out(self, width: int, taken: Mapping[str, int]) -> dict[str, Portion]:
        for name, sources in self._sources.items():
            self._lanes[name] = min(self._lanes[name], _lanes_wanted(sources))
        committed = {name: max(self._lanes[name], self._asked[name], taken[name]) for name in self._names}
        free, portions = max(0, width - sum(committed.values())), dict.fromkeys(self._names, Portion())
        for name in filter(self._sources.__contains__, self._names):
            lanes = self._lanes[name] = min(_lanes_wanted(self._sources[name]), committed[name] + free)
            free, self._asked[name] = free - max(0, lanes - committed[name]), max(self._asked[name], lanes)
            portions[name] = _portion(self._sources[name], lanes)
        return portions


def _taken(outlook: Outlook, held: int) -> int:
    return held if outlook.lanes_taken is None else min(held, outlook.lanes_taken)


def _by_role(sources: Sequence[LaneSource], has_deadline: bool) -> tuple[dict[LaneSource, float], list[LaneSource]]:
    """Those that take any lane that they can, with their prices, and the dedicated ones that are held in reserve."""
    stand_ins = [each for each in sources if not each.is_spot and each.outlook.pool.spec.on_spot]
    ordinary = in_order([each for each in sources if each not in stand_ins])
    first_spot = next((place for place, each in enumerate(ordinary) if each.is_spot), len(ordinary))
    behind_spot = [each for each in list(ordinary)[first_spot:] if not each.is_spot and each.outlook.pool.traits.boots]
    reserves = [each for each in sources if each in stand_ins or (has_deadline and each in behind_spot)]
    reserves = [each for each in reserves if each.outlook.pool.spec.dedicated_limit or each.goal]
    return {each: price for each, price in ordinary.items() if each not in reserves}, list(in_order(reserves))


def _trim(sources: Sequence[LaneSource], most: float) -> None:
    """Idle lanes go first, and the dearest first."""
    excess = sum(each.goal for each in sources) - int(min(most, 1e12))
    for keeps_busy in (True, False):
        for source in reversed(sources):
            less = max(0, min(excess, source.goal - (source.supply.busy if keeps_busy else 0)))
            source.goal, excess = source.goal - less, excess - less


def _lanes_wanted(sources: Iterable[LaneSource]) -> int:
    """Where both capacities share a queue, tasks on the nodes that are to go must not keep the others idle."""
    sources = list(sources)
    return sum(
        max(each.goal, each.supply.busy if any(o.goal for o in sources if o is not each) else 0) for each in sources
    )


def _portion(sources: Sequence[LaneSource], lanes: int) -> Portion:
    spare = lanes - sum(each.supply.busy for each in sources)
    nodes_for = {}
    for source in sources:
        more = max(0, min(spare, source.goal - source.supply.busy))
        source.given, spare = min(source.goal, source.supply.busy + more), spare - more
        # Alone in its pool, it gives up each node as its task ends. A cloud would drain another and leave that idle.
        follows_tasks = source.goal and not any(each.goal for each in sources if each is not source)
        nodes_for[source.is_spot] = max(source.given, source.supply.busy if follows_tasks else 0)
    return Portion(lanes, nodes_for.get(True, 0), nodes_for[False])
