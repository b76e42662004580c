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
from poolkeeper.planning.run_times import Begun, TaskDuration, begun_tasks, estimate
from poolkeeper.planning.work import LIKELY, QueuedWork, RiskProfile, Work


class Deadline(NamedTuple):
    """When a job is due, and the time from which its allowance is counted."""

    counted_from: float
    due: float

    def has_waited_for_sample(self, now: float) -> bool:
        return now - self.counted_from >= tuning.SAMPLE_AFTER * (self.due - self.counted_from)


class Forecast(NamedTuple):
    """When a job is expected to finish, if that can be told, and whether it will miss its deadline."""

    finish: float | None
    late: bool
    # The job waits for another job that will stop at its cap.
    is_behind_cap: bool = False


class NodeLimits(NamedTuple):
    """The nodes that a job and the earlier jobs could get. Across several pools, a node here is one slot."""

    per_node: int
    # The most nodes in all, and the most that can be counted on without spot.
    nodes: int
    dedicated: int
    # The dedicated nodes that stand in for spot just now.
    bought: int
    # The nodes that can be had just now, with and without those that a deadline may buy.
    available: int
    available_without_buying: int
    may_buy: bool
    # The spot price, as a share of the dedicated price.
    spot_price: float
    # Seconds from the loss of a node until a dedicated one is asked for, and from then until that node works.
    reaction: float
    boot: float
    # Seconds until the job's first node works.
    start_up: float
    # Where each wave boots its own VMs, how long they live.
    wave_seconds: float | None = None
    # How long spot has been short.
    short_for: float = 0.0
    # The work of the earlier jobs, and the nodes that they can use.
    node_seconds_ahead: float = 0.0
    nodes_ahead: float = 0.0
    # The nodes that are left unbought while spot is short, so that it can be asked for.
    probe_nodes: int = 1


class Demand(NamedTuple):
    """The nodes that a deadline needs just now."""

    # How many working nodes to keep, spot or dedicated, and the most of them that may be spot.
    nodes: int = 0
    spot: float = math.inf
    # The job can't spare the one node with which a pool probes whether spot is back.
    needs_every_node: bool = False
    # Across several pools, the most slots on dedicated nodes that the job's cap can pay for.
    affordable: float = math.inf


NO_DEMAND = Demand()


class Purchase(NamedTuple):
    """When dedicated nodes will begin to work, and when the job will then end, if spot stays as short as it is."""

    begins: float
    ends: float


class Projection(NamedTuple):
    """What `DeadlineModel` works out for a job: its remaining work, its demand, and when it could end."""

    # The task-seconds that are left. None if there is no telling yet.
    seconds_left: float | None = None
    task_seconds: float | None = None
    demand: Demand = NO_DEMAND
    # When the job would end on all the nodes that can be had, and on those that no deadline has to buy.
    soonest: float | None = None
    finish_without_buying: float = math.inf
    purchase: Purchase | None = None


def _shortage_profile() -> RiskProfile:
    """Return the cautious profile, which decides how many dedicated nodes cover a spot shortage."""
    return RiskProfile(tuning.COVER_STANDARD_ERRORS, tuning.COVER_RISK, math.inf)


def _leave_spot_profile() -> RiskProfile:
    """Return the optimistic profile, which decides when to give up spot altogether, since that is dear."""
    return RiskProfile(0, LIKELY.risk, tuning.LEAVE_SPOT_TAIL_MARGIN, tuning.LEAVE_SPOT_DISCOUNT)


class DeadlineModel:
    """Works out one job's projection at one moment, from what is known of its tasks."""

    def __init__(self, snapshot: JobSnapshot, usages: Collection[PoolUsage], limits: NodeLimits, now: float) -> None:
        self._snapshot = snapshot
        self._usages = usages
        self._limits = limits
        self._now = now
        self._work_by_profile: dict[RiskProfile, QueuedWork] = {}
        self._begun: dict[int, Begun] = {}
        self._duration: TaskDuration | None = None
        if snapshot.slots:
            self._begun = begun_tasks(snapshot, now)
            self._duration = estimate(snapshot, now, self._begun)

    def projection(self, deadline: Deadline | None, affordable_dedicated: float) -> Projection:
        """`affordable_dedicated` is how many tasks the job's cap lets run on dedicated nodes."""
        limits = self._limits
        duration = self._duration
        seconds_left = self._queued_work(duration, _leave_spot_profile()).work.seconds if duration else None
        if deadline is None:
            return Projection(seconds_left, duration.mean if duration else None)
        demand = Demand()
        purchase = None
        if limits.may_buy and self._snapshot.slots:
            if duration:
                demand, purchase = self._demand(duration, deadline)
            demand = demand._replace(nodes=max(demand.nodes, self._nodes_for_sample(deadline)))
            # The cap outranks the deadline: a job that can't afford dedicated nodes stays on spot.
            affordable_nodes = affordable_dedicated / min(limits.per_node, self._snapshot.slots)
            if affordable_nodes < demand.nodes:
                demand = Demand(int(affordable_nodes))
                purchase = None
        if duration is None:
            return Projection(demand=demand)
        likely = self._queued_work(duration, LIKELY)
        without_buying = limits.available_without_buying
        if len(self._snapshot.running) == self._snapshot.unfinished:
            # No other job can delay tasks that already run, and they need no more nodes.
            likely = QueuedWork(likely.work)
            without_buying = limits.available
        soonest = self._now + likely.time_on(limits.available) + limits.start_up
        finish_without_buying = self._now + likely.time_on(without_buying)
        return Projection(seconds_left, duration.mean, demand, soonest, finish_without_buying, purchase)

    def _queued_work(self, duration: TaskDuration, profile: RiskProfile) -> QueuedWork:
        if profile not in self._work_by_profile:
            limits = self._limits
            finished = self._snapshot.run_times.finished
            if profile is LIKELY and limits.wave_seconds and finished.tasks:
                # A forecast expects the stragglers that have been seen, and not those that are feared.
                duration = duration._replace(high=min(duration.high, duration.mean + finished.deviation))
            duration = _with_wave_overhead(duration, self._snapshot, limits)
            work = Work.of(self._snapshot, duration, self._begun, limits.per_node, profile)
            self._work_by_profile[profile] = QueuedWork(work, limits.node_seconds_ahead, limits.nodes_ahead)
        return self._work_by_profile[profile]

    @property
    def _is_shortage_brief(self) -> bool:
        """A dedicated node stays for a whole task, and most shortages pass. So doubt alone doesn't buy one at once."""
        limits = self._limits
        duration = self._duration
        return duration is not None and not limits.bought and limits.short_for < tuning.BRIEF_SHORTAGE * duration.mean

    def _nodes_for_sample(self, deadline: Deadline) -> int:
        snapshot = self._snapshot
        limits = self._limits
        finished = snapshot.run_times.finished
        variation = finished.deviation / finished.mean if finished.total else 0
        least_tasks = tuning.GUESS_WEIGHT if snapshot.spec.expected_task_duration else tuning.SAMPLE_TASKS
        is_known = finished.tasks >= max(least_tasks, (variation / tuning.SAMPLE_PRECISION) ** 2)
        if is_known or not deadline.has_waited_for_sample(self._now) or self._is_shortage_brief:
            return 0
        return whole_nodes(min(snapshot.slots / limits.per_node, limits.nodes) * tuning.SAMPLE_NODES)

    def _demand(self, duration: TaskDuration, deadline: Deadline) -> tuple[Demand, Purchase]:
        snapshot = self._snapshot
        limits = self._limits
        now = self._now
        time_left = deadline.due - now
        optimistic = self._queued_work(duration, _leave_spot_profile())
        cautious = optimistic if self._is_shortage_brief else self._queued_work(duration, _shortage_profile())
        max_nodes = min(limits.nodes, cautious.nodes)
        buyable = min(limits.dedicated, max_nodes)
        start_up = limits.boot + limits.reaction
        slots = max(1, min(snapshot.slots, max_nodes * limits.per_node))
        spot_slots = spot_odds.slots_worth_the_risk(
            snapshot, self._usages, duration, slots, limits.spot_price, limits.boot
        )
        spot = spot_slots / limits.per_node
        # A preemption costs the work of the running tasks, and the wait for dedicated nodes.
        safe_time = time_left - optimistic.work.preemption_loss - start_up
        # Giving up spot is of no use to a job that will be late by a whole task in any case.
        least_time = optimistic.work.seconds / slots
        is_within_reach = now <= deadline.due and least_time <= time_left + optimistic.work.preemption_loss
        is_last_chance = is_within_reach and safe_time < optimistic.time_on(max_nodes)
        if spot < 1 or is_last_chance:
            return Demand(max_nodes, 0, needs_every_node=True), Purchase(now, now)
        margin = cautious.work.preemption_loss + 2 * start_up
        planned_end = now + time_left - optimistic.work.preemption_loss - 2 * start_up
        # A job with few slots needs all its nodes whenever it runs, so its pace alone says nothing of its slack.
        slack = time_left - cautious.time_on(buyable) / tuning.START_BUYING_AT - margin - start_up
        is_buying = limits.bought >= min(buyable, whole_nodes(max_nodes * tuning.SAMPLE_NODES) + 1) > 0
        if slack > 0 and not is_buying:
            return Demand(0, spot), Purchase(now + slack, planned_end)
        needed_nodes = cautious.nodes_within(time_left - margin, max_nodes)
        nodes = min(needed_nodes, max_nodes) if needed_nodes >= buyable * tuning.STOP_BUYING_AT else 0
        needs_every_node = (
            nodes == max_nodes and is_within_reach and safe_time < optimistic.time_on(max_nodes - limits.probe_nodes)
        )
        return Demand(nodes, spot, needs_every_node), Purchase(now, planned_end)


def _with_wave_overhead(duration: TaskDuration, snapshot: JobSnapshot, limits: NodeLimits) -> TaskDuration:
    """Add to each task its share of its wave's boot, and of the slots that idle at the wave's end."""
    if limits.wave_seconds is None:
        return duration
    rounds = 1 if snapshot.spec.in_order else duration.rounds_in(limits.wave_seconds)
    idle = duration.idle_seconds_after(rounds) if min(snapshot.slots, limits.per_node) > 1 else 0
    extra = (limits.boot + idle) / rounds
    longest = duration.longest
    if longest:
        longest += extra
    return duration._replace(mean=duration.mean + extra, high=duration.high + extra, longest=longest)


def forecast(projection: Projection, deadline: Deadline, finish_with_buying: float, now: float) -> Forecast:
    """Return when the job should finish, and whether that is late.

    `finish_with_buying` is when the dedicated nodes that will be bought, for this job or later ones, should finish it.
    """
    if projection.soonest is None:
        return Forecast(None, now > deadline.due)
    finish = max(projection.soonest, min(projection.finish_without_buying, finish_with_buying))
    return Forecast(finish if math.isfinite(finish) else None, finish > deadline.due)
