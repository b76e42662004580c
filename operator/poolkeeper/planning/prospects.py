"""The nodes that one job's deadline needs.

A job stays on spot while dedicated nodes, bought later, could still finish it with time to spare. After that it
keeps a steady pace, with dedicated nodes covering what spot doesn't give. Spot is given up only when one more
preemption would make the job late, or when it costs more for each task that it finishes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from poolkeeper.api.pool import PoolSpec
from poolkeeper.jobs.offer import Offer
from poolkeeper.planning import spot_odds
from poolkeeper.planning.observation import whole_nodes
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.run_times import GUESS_WEIGHT, TaskDuration, begun_tasks, estimate
from poolkeeper.planning.work import LIKELY, Caution, Work, WorkQueue

# Covering a shortage costs little if it proves needless, so that is decided with more caution than leaving spot.
_TO_COVER = Caution(errors=1.5, risk=0.05, surprise=math.inf)
_TO_LEAVE_SPOT = Caution(errors=0, risk=0.25, surprise=6, is_modest=True)
# A shortage is brief until it has lasted this share of a task's time.
_BRIEF = 0.25
# Buy once the pace that is needed reaches this share of what dedicated nodes can give, and stop below the next.
_ENGAGE = 0.88
_DISENGAGE = 0.6
# The share of the time that is kept for what the plan overlooks.
_SPARE = 0.005
# Waiting for spot is safe only if the work is known. So after this share of the time, this share of the nodes is kept
# working until so many tasks have finished, or enough to check the user's guess.
_SCOUT_AFTER, _SCOUT_NODES, _SAMPLE = 0.03, 0.125, 8
# Where tasks differ much, it goes on until the standard error of their mean is this share of it.
_PRECISION = 0.12
# From the end of a wave until the next works, in boot times.
_WAVE_BOOTS = 1.25


@dataclass(frozen=True)
class Forecast:
    finish: float | None
    late: bool


class Means(NamedTuple):
    """What a job could get."""

    per_node: int
    # The most nodes in all, and the most that can be counted on without spot.
    nodes: int
    dedicated: int
    # The dedicated nodes that stand in for spot just now.
    bought: int
    # As a share of the dedicated price.
    spot_price: float
    # From the loss of a node until a dedicated one is asked for, and from then until it works.
    reaction: float
    boot: float
    # Where each wave boots its own VMs, how long they live.
    wave_seconds: float | None = None
    # How long spot has been short.
    short_for: float = 0.0


class Need(NamedTuple):
    # Working nodes to keep, of any capacity, and the most of them that may be spot.
    nodes: int = 0
    spot: float = math.inf


class Judgement(NamedTuple):
    need: Need = Need()
    forecast: Forecast | None = None
    work: Work | None = None


class Prospects:
    """One job with what is known of its tasks, behind the work that goes first."""

    def __init__(self, offer: Offer, means: Means, now: float, ahead: tuple[float, float] = (0, 0)) -> None:
        """`ahead` is in node-seconds and nodes."""
        self._offer, self._means, self._now, self._ahead = offer, means, now, ahead
        self._queues: dict[Caution, WorkQueue] = {}
        self._begun = begun_tasks(offer, now) if offer.lanes else {}
        self._duration = estimate(offer, now, self._begun) if offer.lanes else None

    def _queue(self, duration: TaskDuration, caution: Caution) -> WorkQueue:
        if caution not in self._queues:
            duration = _with_wave_overhead(duration, self._offer, self._means)
            work = Work.of(self._offer, duration, self._begun, self._means.per_node, caution)
            self._queues[caution] = WorkQueue(work, *self._ahead)
        return self._queues[caution]

    def work(self) -> Work | None:
        return self._duration and self._queue(self._duration, _TO_LEAVE_SPOT).work

    def need(self, deadline: float) -> Need:
        left = deadline - self._now - _SPARE * (deadline - self._offer.rank.age.created)
        need = self._need(self._duration, left, self._now > deadline) if self._duration else Need()
        need = need._replace(nodes=max(need.nodes, self._scouts(deadline)))
        return self._within_cap(need)

    @property
    def _is_shortage_brief(self) -> bool:
        """A dedicated node stays for a whole task, and most shortages pass. So doubt alone doesn't buy one at once."""
        means, duration = self._means, self._duration
        return duration is not None and not means.bought and means.short_for < _BRIEF * duration.mean

    def _scouts(self, deadline: float) -> int:
        offer, created = self._offer, self._offer.rank.age.created
        spread = offer.durations.deviation / offer.durations.mean if offer.durations.total else 0
        enough = max(GUESS_WEIGHT if offer.spec.expected_task_duration else _SAMPLE, (spread / _PRECISION) ** 2)
        is_known = offer.durations.tasks >= enough
        if is_known or self._is_shortage_brief or self._now - created < _SCOUT_AFTER * (deadline - created):
            return 0
        return whole_nodes(min(offer.lanes / self._means.per_node, self._means.nodes) * _SCOUT_NODES)

    def _need(self, duration: TaskDuration, left: float, is_late: bool) -> Need:
        offer, means = self._offer, self._means
        bold = self._queue(duration, _TO_LEAVE_SPOT)
        careful = bold if self._is_shortage_brief else self._queue(duration, _TO_COVER)
        most = min(means.nodes, careful.nodes)
        buyable, start_up = min(means.dedicated, most), means.boot + means.reaction
        lanes = max(1, min(offer.lanes, most * means.per_node))
        spot = spot_odds.lanes_worth_the_risk(offer, duration, lanes, means.spot_price, means.boot) / means.per_node
        # A preemption costs the tasks in hand, and the wait for dedicated nodes.
        if spot < 1 or (not is_late and left < bold.time_on(most) + bold.work.at_stake + start_up):
            return Need(most, 0)
        margin = careful.work.at_stake + 2 * start_up
        # A narrow job needs all its nodes whenever it runs, so its pace alone says nothing of its slack.
        must_start = careful.time_on(buyable) / _ENGAGE + margin + start_up >= left
        if not (must_start or means.bought >= min(buyable, whole_nodes(most * _SCOUT_NODES) + 1) > 0):
            return Need(0, spot)
        pace = careful.nodes_within(left - margin, most)
        return Need(min(pace, most) if pace >= buyable * _DISENGAGE else 0, spot)

    def _within_cap(self, need: Need) -> Need:
        """The cap outranks the deadline: a job that can't afford dedicated nodes stays on spot."""
        affordable = self._offer.affordable_dedicated / self._means.per_node
        return need if affordable >= need.nodes else Need(int(affordable))

    def forecast(self, deadline: float, nodes: int, without_buying: int, start_up: float) -> Forecast:
        """`nodes` are all that can be had. Where the deadline buys none, so are those `without_buying`."""
        if self._duration is None:
            return Forecast(None, self._now > deadline)
        queue = self._queue(self._duration, LIKELY)
        soonest = self._now + queue.time_on(nodes) + start_up
        if soonest > deadline:
            return Forecast(soonest if math.isfinite(soonest) else None, True)
        # Dedicated nodes are bought only as needed, so short of spot the job ends close to its deadline.
        unaided = self._now + queue.time_on(without_buying)
        return Forecast(max(soonest, min(unaided, deadline - queue.work.at_stake)), late=False)


def _with_wave_overhead(duration: TaskDuration, offer: Offer, means: Means) -> TaskDuration:
    """Each task's share of its wave's boot, and of the lanes that idle at its end."""
    if means.wave_seconds is None:
        return duration
    rounds = 1 if offer.spec.in_order else duration.rounds_in(means.wave_seconds)
    idle = duration.straggling(rounds) if min(offer.lanes, means.per_node) > 1 else 0
    extra = (means.boot * _WAVE_BOOTS + idle) / rounds
    longest = duration.longest and duration.longest + extra
    return duration._replace(mean=duration.mean + extra, high=duration.high + extra, longest=longest)


def spot_price(spec: PoolSpec) -> float:
    """As a share of the dedicated price."""
    spot, dedicated = spec.node_price(spot=True), spec.node_price(spot=False)
    return spot / dedicated if spot is not None and dedicated else spot_odds.USUAL_PRICE


class Judgements:
    """What was last worked out for each job. That takes time and changes slowly, so it is kept for a while."""

    def __init__(self, pace: Pace) -> None:
        self._max_age = pace.replanning
        self._kept: dict[str, tuple[object, float, Judgement]] = {}

    def of(self, offer: Offer, terms: object, now: float, judge: Callable[[], Judgement]) -> Judgement:
        """`terms` is whatever else should have it worked out again at once."""
        sizes = (offer.lanes, offer.unfinished, offer.durations.tasks, int(min(offer.affordable_dedicated, 1e9)))
        terms = (terms, offer.job, id(offer.spec), *(size.bit_length() for size in sizes))
        kept = self._kept.get(offer.job.uid)
        if not (kept and kept[0] == terms and now - kept[1] < self._max_age):
            kept = self._kept[offer.job.uid] = (terms, now, judge())
        return kept[2]

    def keep_only(self, offers: Sequence[Offer]) -> None:
        if len(self._kept) > len(offers):
            self._kept = {uid: self._kept[uid] for offer in offers if (uid := offer.job.uid) in self._kept}
