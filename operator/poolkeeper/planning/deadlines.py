"""The nodes that one job's deadline needs, behind the work that goes before it.

A job stays on spot while dedicated nodes, bought later, could still finish it with time to spare. After that it
keeps a steady pace, with dedicated nodes covering what spot doesn't give. Spot is given up only when one more
preemption would make the job late, or when it costs more for each task that it finishes.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from poolkeeper.jobs.ledger import PoolUsage
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning import spot_odds, tuning
from poolkeeper.planning.observation import whole_nodes
from poolkeeper.planning.run_times import TaskDuration, begun_tasks, estimate
from poolkeeper.planning.work import LIKELY, QueuedWork, RiskProfile, Work


class Deadline(NamedTuple):
    counted_from: float
    due: float

    def has_waited_for_sample(self, now: float) -> bool:
        return now - self.counted_from >= tuning.SAMPLE_AFTER * (self.due - self.counted_from)


class Forecast(NamedTuple):
    finish: float | None
    late: bool


class NodeLimits(NamedTuple):
    """What a job could get, together with the jobs before it. Across several pools, a node here is one slot."""

    per_node: int
    # The most nodes in all, and the most that can be counted on without spot.
    nodes: int
    dedicated: int
    # The dedicated nodes that stand in for spot just now.
    bought: int
    # The nodes that can be had just now, with and without those that a deadline may buy.
    available: int
    available_unaided: int
    may_buy: bool
    # As a share of the dedicated price.
    spot_price: float
    # From the loss of a node until a dedicated one is asked for, and from then until it works.
    reaction: float
    boot: float
    # The wait until its first node works.
    start_up: float
    # Where each wave boots its own VMs, how long they live.
    wave_seconds: float | None = None
    # How long spot has been short.
    short_for: float = 0.0
    # The work of the jobs before it, and the nodes that they can use.
    node_seconds_ahead: float = 0.0
    nodes_ahead: float = 0.0
    # The nodes that are left unbought while spot is short, so that it can be asked for.
    asking: int = 1


class Demand(NamedTuple):
    # Working nodes to keep, of any capacity, and the most of them that may be spot.
    nodes: int = 0
    spot: float = math.inf
    # It can't spare the one node with which a pool asks whether spot is back.
    needs_every_node: bool = False


NO_DEMAND = Demand()


class Purchase(NamedTuple):
    """If spot stays as short as it is: when dedicated nodes will begin to work, and when the job will then end."""

    begins: float
    ends: float


class Projection(NamedTuple):
    # The task-seconds that are left. None if there is no telling yet.
    seconds_left: float | None = None
    task_seconds: float | None = None
    demand: Demand = NO_DEMAND
    # When it would end on all the nodes that can be had, and on those that no deadline has to buy.
    soonest: float | None = None
    unaided: float = math.inf
    purchase: Purchase | None = None


def _to_cover() -> RiskProfile:
    return RiskProfile(tuning.COVER_STANDARD_ERRORS, tuning.COVER_RISK, math.inf)


def _to_leave_spot() -> RiskProfile:
    return RiskProfile(0, LIKELY.risk, tuning.LEAVE_SPOT_SURPRISE, tuning.LEAVE_SPOT_DISCOUNT)


class DeadlineModel:
    """One job at one moment, with what is known of its tasks."""

    def __init__(self, snapshot: JobSnapshot, parts: Collection[PoolUsage], limits: NodeLimits, now: float) -> None:
        self._snapshot = snapshot
        self._parts = parts
        self._limits = limits
        self._now = now
        self._queues: dict[RiskProfile, QueuedWork] = {}
        self._begun = begun_tasks(snapshot, now) if snapshot.slots else {}
        self._duration = estimate(snapshot, now, self._begun) if snapshot.slots else None

    def projection(self, deadline: Deadline | None, affordable_dedicated: float) -> Projection:
        """`affordable_dedicated` is how many tasks its cap lets run on dedicated nodes."""
        limits, duration = self._limits, self._duration
        seconds_left = self._queue(duration, _to_leave_spot()).work.seconds if duration else None
        if deadline is None:
            return Projection(seconds_left, duration and duration.mean)
        demand, purchase = Demand(), None
        if limits.may_buy and self._snapshot.slots:
            if duration:
                demand, purchase = self._demand(duration, deadline)
            demand = demand._replace(nodes=max(demand.nodes, self._nodes_for_sample(deadline)))
            # The cap outranks the deadline: a job that can't afford dedicated nodes stays on spot.
            if affordable_dedicated / limits.per_node < demand.nodes:
                demand, purchase = Demand(int(affordable_dedicated / limits.per_node)), None
        if duration is None:
            return Projection(demand=demand)
        likely = self._queue(duration, LIKELY)
        soonest = self._now + likely.time_on(limits.available) + limits.start_up
        unaided = self._now + likely.time_on(limits.available_unaided)
        return Projection(seconds_left, duration.mean, demand, soonest, unaided, purchase)

    def _queue(self, duration: TaskDuration, profile: RiskProfile) -> QueuedWork:
        if profile not in self._queues:
            limits = self._limits
            finished = self._snapshot.run_times.finished
            if profile is LIKELY and limits.wave_seconds and finished.tasks:
                # A forecast expects the stragglers that have been seen, and not those that are feared.
                duration = duration._replace(high=min(duration.high, duration.mean + finished.deviation))
            duration = _with_wave_overhead(duration, self._snapshot, limits)
            work = Work.of(self._snapshot, duration, self._begun, limits.per_node, profile)
            self._queues[profile] = QueuedWork(work, limits.node_seconds_ahead, limits.nodes_ahead)
        return self._queues[profile]

    @property
    def _is_shortage_brief(self) -> bool:
        """A dedicated node stays for a whole task, and most shortages pass. So doubt alone doesn't buy one at once."""
        limits, duration = self._limits, self._duration
        return duration is not None and not limits.bought and limits.short_for < tuning.BRIEF_SHORTAGE * duration.mean

    def _nodes_for_sample(self, deadline: Deadline) -> int:
        snapshot, limits = self._snapshot, self._limits
        is_known = snapshot.run_times.finished.tasks >= tuning.GUESS_WEIGHT
        if is_known or not deadline.has_waited_for_sample(self._now) or self._is_shortage_brief:
            return 0
        return whole_nodes(min(snapshot.slots / limits.per_node, limits.nodes) * tuning.SAMPLE_NODES)

    def _demand(self, duration: TaskDuration, deadline: Deadline) -> tuple[Demand, Purchase]:
        snapshot, limits, now = self._snapshot, self._limits, self._now
        left = deadline.due - now
        bold = self._queue(duration, _to_leave_spot())
        careful = bold if self._is_shortage_brief else self._queue(duration, _to_cover())
        most = min(limits.nodes, careful.nodes)
        buyable = min(limits.dedicated, most)
        start_up = limits.boot + limits.reaction
        slots = max(1, min(snapshot.slots, most * limits.per_node))
        worth_the_risk = spot_odds.slots_worth_the_risk(
            snapshot, self._parts, duration, slots, limits.spot_price, limits.boot
        )
        spot = worth_the_risk / limits.per_node
        # A preemption costs the tasks in hand, and the wait for dedicated nodes.
        safe_time = left - bold.work.at_stake - start_up
        is_last_chance = now <= deadline.due and safe_time < bold.time_on(most)
        if spot < 1 or is_last_chance:
            return Demand(most, 0, needs_every_node=True), Purchase(now, now)
        margin = careful.work.at_stake + 2 * start_up
        planned_end = now + left - bold.work.at_stake - 2 * start_up
        # A narrow job needs all its nodes whenever it runs, so its pace alone says nothing of its slack.
        slack = left - careful.time_on(buyable) / tuning.START_BUYING_AT - margin - start_up
        is_buying = limits.bought >= min(buyable, whole_nodes(most * tuning.SAMPLE_NODES) + 1) > 0
        if slack > 0 and not is_buying:
            return Demand(0, spot), Purchase(now + slack, planned_end)
        pace = careful.nodes_within(left - margin, most)
        nodes = min(pace, most) if pace >= buyable * tuning.STOP_BUYING_AT else 0
        needs_every_node = nodes == most and now <= deadline.due and safe_time < bold.time_on(most - limits.asking)
        return Demand(nodes, spot, needs_every_node), Purchase(now, planned_end)


def _with_wave_overhead(duration: TaskDuration, snapshot: JobSnapshot, limits: NodeLimits) -> TaskDuration:
    """Each task's share of its wave's boot, and of the slots that idle at its end."""
    if limits.wave_seconds is None:
        return duration
    rounds = 1 if snapshot.spec.in_order else duration.rounds_in(limits.wave_seconds)
    idle = duration.straggling(rounds) if min(snapshot.slots, limits.per_node) > 1 else 0
    extra = (limits.boot + idle) / rounds
    longest = duration.longest and duration.longest + extra
    return duration._replace(mean=duration.mean + extra, high=duration.high + extra, longest=longest)


def forecast(projection: Projection, deadline: Deadline, aided_finish: float, now: float) -> Forecast:
    """`aided_finish` is when the dedicated nodes that will be bought, for it or for later jobs, should finish it."""
    if projection.soonest is None:
        return Forecast(None, now > deadline.due)
    finish = max(projection.soonest, min(projection.unaided, aided_finish))
    return Forecast(finish if math.isfinite(finish) else None, finish > deadline.due)
