"""What a job's `maxCost` leaves for tasks that no pool holds yet."""

import math
from bisect import bisect_right
from typing import NamedTuple

from poolkeeper.jobs.funds import Funds
from poolkeeper.jobs.pool import Billing
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning import tuning
from poolkeeper.planning.observation import whole_nodes
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.rates import PriceList, Rates
from poolkeeper.planning.run_times import estimate
from poolkeeper.planning.snapshot import JobBudget, JobInPool, PoolCapacity, QueuedJob, QueueSnapshot

# A job that its cap can't pay for in full spends at most this share of what is left on boots and idle time.
_MOST_OVERHEAD = 0.25


def review(job: QueuedJob, cap: float, queue: QueueSnapshot, price_list: PriceList, now: float) -> JobBudget:
    snapshot = job.snapshot
    seconds = _expected_seconds(snapshot, queue.pace, now)
    rates = {
        name: price_list.rates(state.pool, snapshot, seconds)
        for name, state in job.pools.items()
        if state.pool and state.pool.node.cpu
    }
    usable = [name for name in rates if not job.pools[name].is_ruled_out] or list(rates)
    if not usable:
        return JobBudget(Funds(), {}, 0.0)
    cheapest = min((rates[name] for name in usable), key=lambda each: each.task)
    lowest = min(rates[name].cheapest_task for name in usable)
    premium = max(rates[name].dedicated_task for name in usable) - lowest
    unspent = cap - job.spent
    left, slots_on_nodes = unspent, 0.0
    for name, each in rates.items():
        left -= _owed_for_tasks(job.pools[name], each, seconds, now)
        if capacity := queue.pools.get(name):
            owed, nodes = _owed_for_nodes(snapshot, job.pools[name], capacity, each)
            left -= owed
            slots_on_nodes += nodes * each.per_node
    falls_short = snapshot.has_run_time and bool(snapshot.ready) and left < len(snapshot.ready) * lowest
    frugal_slots = _frugal_slots(snapshot, cheapest, unspent, slots_on_nodes)
    pools_slots = sum(_slots_in(job.pools[name], rates[name]) for name in usable)
    free_slots = sum(_slots_in(job.pools[name], rates[name], only_min_nodes=True) for name in usable)
    most_slots = min(snapshot.max_running, pools_slots, frugal_slots)
    growth = _Growth(snapshot, cheapest, slots_on_nodes, free_slots, most_slots)
    left = growth.less_new_nodes(left)
    if (
        not snapshot.has_run_time
        and len(snapshot.submitted) <= 1
        and unspent > growth.cost_of_boots(1 - len(snapshot.submitted))
    ):
        # One task goes even if the time that we assume is too dear, since only it can tell the real one.
        left = max(left, 0.0 if snapshot.submitted else cheapest.task)
    to_finish = snapshot.unfinished * lowest + growth.cost_of_nodes(len(snapshot.ready))
    dedicated_tasks = max(0, math.floor(min((unspent - to_finish) / premium, 1e12))) if premium > 0 else math.inf
    slot_limit = frugal_slots if frugal_slots < pools_slots else math.inf
    funds = Funds(left, dedicated_tasks, unspent <= 0, falls_short, slot_limit)
    return JobBudget(funds, {name: each.task for name, each in rates.items()}, to_finish)


def _frugal_slots(snapshot: JobSnapshot, rates: Rates, unspent: float, slots_on_nodes: float) -> float:
    """Fewer nodes take longer, and get more tasks done for the money."""
    if not rates.boot + rates.idle:
        return math.inf
    for_overhead = max(unspent - snapshot.unfinished * rates.task, unspent * _MOST_OVERHEAD)
    nodes = max(1, math.floor(min(for_overhead / (rates.boot + rates.idle), 1e12)))
    return max(nodes * rates.per_node, math.floor(slots_on_nodes + 1e-9))


def within_budget(job: QueuedJob, budget: JobBudget) -> JobSnapshot:
    """No pool should get nodes for tasks that the cap won't let start."""
    snapshot = job.snapshot
    costs = (task for name, task in budget.task_costs.items() if not job.pools[name].is_ruled_out)
    more = max(map(budget.funds.tasks_at, costs), default=0)
    slots = min(budget.funds.most_slots, len(snapshot.submitted) + more)
    return snapshot._replace(slots=int(min(snapshot.slots, max(len(snapshot.running), slots))))


def _expected_seconds(snapshot: JobSnapshot, pace: Pace, now: float) -> float:
    """Until a task has finished, and with no guess, a task is taken to be as long as a wave."""
    duration = estimate(snapshot, now)
    if duration and snapshot.has_run_time:
        return duration.mean
    return min(max(pace.wave, duration.high if duration else 0), snapshot.task.timeout or math.inf)


def _owed_for_tasks(state: JobInPool, rates: Rates, seconds: float, now: float) -> float:
    """For those that the pool holds, beyond what they have been charged."""
    ages = (max(0.0, now - since) for since in state.running.values())
    seconds_left = sum(max(seconds, tuning.OVERDUE_FACTOR * age) - age for age in ages)
    return (state.held - len(state.running)) * rates.task + seconds_left * rates.second


def _owed_for_nodes(
    snapshot: JobSnapshot, state: JobInPool, capacity: PoolCapacity, rates: Rates
) -> tuple[float, float]:
    """What the job's nodes will cost besides its tasks, and how many nodes it can use without a new one."""
    if capacity.pool.traits.billing is Billing.OWN_NODES:
        return 0.0, math.ceil(len(state.running) / rates.per_node)
    nodes = capacity.nodes_by_job.get(snapshot.job.uid, 0.0)
    always_there = capacity.pool.spec.min_nodes
    booting = min(capacity.seen.nodes.booting, max(0.0, nodes - len(state.running) / rates.per_node))
    return max(0.0, nodes - always_there) * rates.idle + booting * rates.boot / 2, max(nodes, always_there)


def _slots_in(state: JobInPool, rates: Rates, only_min_nodes: bool = False) -> int:
    if state.pool is None:
        return 0
    return (state.pool.spec.min_nodes if only_min_nodes else state.pool.spec.node_limit) * rates.per_node


class _Growth(NamedTuple):
    """More tasks can mean more nodes, each with its boot, its idle time and its unfilled slots."""

    snapshot: JobSnapshot
    rates: Rates
    slots_on_nodes: float
    # Those of `minNodes`, which the pool pays for while they are empty.
    free_slots: float
    most_slots: float

    def cost_of_boots(self, more_tasks: int) -> float:
        slots = min(len(self.snapshot.submitted) + more_tasks, self.most_slots)
        new_nodes = max(0, whole_nodes((slots - self.slots_on_nodes) / self.rates.per_node))
        return new_nodes * (self.rates.boot + self.rates.idle)

    def cost_of_nodes(self, more_tasks: int) -> float:
        tasks = len(self.snapshot.submitted) + more_tasks
        # The unfilled slots beside tasks that run are being charged already.
        waiting = tasks - len(self.snapshot.running)
        unfilled = -tasks % self.rates.per_node if waiting and tasks > self.free_slots else 0
        return self.cost_of_boots(more_tasks) + unfilled * self.rates.task

    def less_new_nodes(self, left: float) -> float:
        """What remains for tasks, once the nodes for as many as can be paid for are set aside."""
        task, ready = self.rates.task, len(self.snapshot.ready)
        if not (task and self.rates.boot):
            return left
        tasks = bisect_right(range(1, ready + 1), left, key=lambda more: more * task + self.cost_of_nodes(more))
        left -= self.cost_of_nodes(tasks)
        return left if tasks == ready else min(left, (tasks + 0.5) * task)
