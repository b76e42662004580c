"""What a job's cap leaves for tasks that no pool holds yet. The cap is `maxCost`, or the job's part of a budget."""

import math
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from poolkeeper.jobs.funds import Funds
from poolkeeper.jobs.pool import Billing
from poolkeeper.jobs.snapshot import JobSnapshot, PlannedSlots
from poolkeeper.planning import dearer_nodes, tuning
from poolkeeper.planning.observation import least_on_dedicated, round_down, whole_nodes
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.rates import PriceList, Rates
from poolkeeper.planning.run_times import estimate
from poolkeeper.planning.snapshot import JobBudget, JobInPool, PoolCapacity, QueuedJob, QueueSnapshot

# A job that its cap can't pay for in full spends at most this share of what is left on boots and idle time.
_MAX_OVERHEAD_SHARE = 0.25
# The tasks that stay on spot keep this share of their cost in reserve, or the first preemption would stop the job.
_RESERVE_FOR_LOST_WORK = 0.1


def review(job: QueuedJob, cap: float, queue: QueueSnapshot, price_source: PriceList, now: float) -> JobBudget:
    """Work out the job's budget: its cap, less what it has spent and what its held tasks and nodes will still cost."""
    snapshot = job.snapshot
    seconds = assumed_seconds(snapshot, queue.pace, now)
    no_slots = PlannedSlots() if len(job.pools) > 1 else None
    rates = {
        name: price_source.rates(state.pool, snapshot, seconds, job.memory.slots.get(name, no_slots))
        for name, state in job.pools.items()
        if state.pool and state.pool.node.cpu
    }
    budget = _budget(job, cap, queue, rates, (), seconds, now)
    if budget.funds.dedicated_tasks < snapshot.unfinished and (too_dear := _needlessly_dear(job, rates, seconds, now)):
        budget = _budget(job, cap, queue, rates, too_dear, seconds, now)
    if budget.funds.dedicated_tasks < 1:
        kept_on_spot = [name for name in rates if _keeps_job_on_spot(queue.pools.get(name), snapshot)]
        if kept_on_spot:
            rates |= {name: rates[name].on_cheapest_nodes() for name in kept_on_spot}
            budget = _budget(job, cap, queue, rates, budget.too_dear, seconds, now)
    return budget


def _needlessly_dear(job: QueuedJob, rates: Mapping[str, Rates], seconds: float, now: float) -> list[str]:
    """Return the pools whose dedicated nodes cost more than those of other pools, which are enough for the deadline."""
    divider = job.memory.divider
    if not (job.deadline and divider):
        return []
    pools = {
        name: state.pool.spec
        for name, state in job.pools.items()
        if name in rates and state.pool and state.pool.spec.spot.fallback == "ForDeadlines" and not state.is_ruled_out
    }
    snapshot = job.snapshot
    rounds = max(1.0, (job.deadline.due - now) // max(seconds, 1.0))
    lacking = min(snapshot.slots, snapshot.unfinished / rounds)
    for name in sorted(pools, key=lambda name: rates[name].dedicated_task):
        lacking -= min(pools[name].dedicated_limit * rates[name].per_node, divider.dedicated_slots_in(name))
        if lacking <= 0:
            return [other for other in pools if rates[other].dedicated_task > rates[name].dedicated_task]
    return []


def _keeps_job_on_spot(capacity: PoolCapacity | None, snapshot: JobSnapshot) -> bool:
    """A pool that chooses each task's node gives no dedicated one to a job that can't afford it."""
    if capacity is None or capacity.pool.spec.spot.fallback != "ForDeadlines":
        return False
    on_dedicated = capacity.seen.dedicated_tasks_by_job
    return on_dedicated is not None and not on_dedicated.get(snapshot.job.uid)


def _budget(
    job: QueuedJob,
    cap: float,
    queue: QueueSnapshot,
    rates: Mapping[str, Rates],
    too_dear: Collection[str],
    seconds: float,
    now: float,
) -> JobBudget:
    snapshot = job.snapshot
    usable = [name for name in rates if not job.pools[name].is_ruled_out] or list(rates)
    if not usable:
        return JobBudget(Funds(), {}, 0.0)
    cheapest = min((rates[name] for name in usable), key=lambda pool_rates: pool_rates.task)
    lowest_task_cost = min(rates[name].cheapest_task for name in usable)
    to_buy_in = [name for name in usable if name not in too_dear]
    dedicated_premium = max(rates[name].dedicated_task for name in to_buy_in) - lowest_task_cost
    unspent = cap - job.spent
    left = unspent
    after_running = unspent
    slots_on_nodes = 0.0
    # `to_finish` counts running tasks whole, so what has been charged for them must not count as well.
    for_unfinished = unspent
    for name, pool_rates in rates.items():
        state = job.pools[name]
        if state.held:
            for_running = _owed_for_running(state, pool_rates, seconds, now)
            after_running -= for_running
            left -= (state.held - len(state.running)) * pool_rates.task + for_running
        if capacity := queue.pools.get(name):
            owed, nodes = _owed_for_nodes(snapshot, state, capacity, pool_rates)
            left -= owed
            on_spot, on_dedicated = _work_done(snapshot, state, capacity, seconds, now)
            for_unfinished += on_spot * lowest_task_cost + on_dedicated * pool_rates.dedicated_task
            slots_on_nodes += nodes * pool_rates.per_node
    falls_short = snapshot.has_run_time and bool(snapshot.ready) and left < len(snapshot.ready) * lowest_task_cost
    frugal_slots = _frugal_slots(snapshot, cheapest, for_unfinished, slots_on_nodes)
    pools_slots = sum(_slots_in(job.pools[name], rates[name]) for name in usable)
    min_nodes_slots = sum(_slots_in(job.pools[name], rates[name], only_min_nodes=True) for name in usable)
    max_slots = min(snapshot.max_running, pools_slots, frugal_slots)
    node_costs = _NodeCosts(snapshot, cheapest, slots_on_nodes, min_nodes_slots, max_slots)
    left = node_costs.less_new_nodes(left)
    if (
        not snapshot.has_run_time
        and len(snapshot.submitted) <= 1
        and unspent > node_costs.cost_of_boots(1 - len(snapshot.submitted))
    ):
        # One task starts even if its assumed run time is too dear, since only a run can tell the real time.
        left = max(left, 0.0 if snapshot.submitted else cheapest.task)
    for_nodes = node_costs.cost_of_nodes(len(snapshot.ready))
    to_finish = snapshot.unfinished * lowest_task_cost + for_nodes
    if cheapest.task > cheapest.cheapest_task:
        # The premium for dedicated nodes is taken from the spare money, so it must not be in `for_nodes` as well.
        for_unfinished += for_nodes * (1 - cheapest.cheapest_task / cheapest.task)
    dedicated_tasks = math.inf
    if dedicated_premium > 0:
        pools = [(job.pools[name], rates[name]) for name in to_buy_in]
        reserve = min(_RESERVE_FOR_LOST_WORK * lowest_task_cost, dedicated_premium / 2)
        spare = for_unfinished - to_finish - snapshot.unfinished * reserve
        dedicated_tasks = _dedicated_tasks(snapshot, pools, spare, dedicated_premium - reserve)
    if not snapshot.has_run_time and unspent > cheapest.per_node * cheapest.dedicated_task:
        # Likewise, one dedicated node may be bought to learn the run time.
        dedicated_tasks = max(dedicated_tasks, cheapest.per_node)
    slot_limit = frugal_slots if frugal_slots < pools_slots else math.inf
    funds = Funds(left, dedicated_tasks, unspent <= 0, falls_short, slot_limit)
    task_costs = {name: pool_rates.task for name, pool_rates in rates.items()}
    on_dedicated_nodes = _cost_on_dedicated(snapshot, cheapest)
    budget = JobBudget(funds, task_costs, to_finish, too_dear, usable=usable, cost_on_dedicated=on_dedicated_nodes)
    if len(job.pools) == 1:
        return budget
    spare = for_unfinished - to_finish - snapshot.unfinished * _RESERVE_FOR_LOST_WORK * lowest_task_cost
    return budget._replace(dearer_nodes=dearer_nodes.limit(job, budget, rates, after_running, spare))


def _cost_on_dedicated(snapshot: JobSnapshot, rates: Rates) -> float:
    unfilled = -snapshot.unfinished % rates.per_node if rates.dedicated_overhead else 0
    return (snapshot.unfinished + unfilled) * rates.dedicated_task + rates.dedicated_overhead


def _dedicated_tasks(
    snapshot: JobSnapshot, pools: Sequence[tuple[JobInPool, Rates]], spare: float, premium: float
) -> int:
    """Return how many tasks can go on dedicated nodes, if each costs `premium` more there and `spare` must do."""
    most = max(0, math.floor(min(spare / premium, 1e12)))
    rates = max((pool_rates for _, pool_rates in pools), key=lambda pool_rates: pool_rates.dedicated_task)
    if not rates.dedicated_overhead:
        return most
    max_nodes = sum(state.pool.spec.dedicated_limit for state, _ in pools if state.pool)
    nodes_at_work = len(snapshot.running) // rates.per_node

    def extra_cost(tasks: int) -> float:
        new_nodes = max(0, min(math.ceil(tasks / rates.per_node), max_nodes) - nodes_at_work)
        unfilled = -tasks % rates.per_node if tasks > len(snapshot.running) else 0
        cost = (tasks + unfilled) * premium + new_nodes * rates.dedicated_overhead
        if tasks < snapshot.unfinished:
            # The other tasks will need a spot node of their own.
            cost += rates.cheapest_overhead
        return cost

    if most >= snapshot.unfinished and extra_cost(snapshot.unfinished) <= spare:
        return most
    # A node's unfilled slots cost as much as tasks.
    on_whole_nodes = range(rates.per_node, min(most + 1, snapshot.unfinished), rates.per_node)
    return rates.per_node * bisect_right(on_whole_nodes, spare, key=extra_cost)


def _frugal_slots(snapshot: JobSnapshot, rates: Rates, unspent: float, slots_on_nodes: float) -> float:
    """Return the most slots whose boots and idle time the job can afford.

    Fewer nodes take longer, but get more tasks done for the money.
    """
    if not rates.boot + rates.idle:
        return math.inf
    for_overhead = unspent - snapshot.unfinished * rates.task
    if for_overhead < 0 or not snapshot.has_run_time:
        for_overhead = max(for_overhead, unspent * _MAX_OVERHEAD_SHARE)
    nodes = max(1, math.floor(min(for_overhead / (rates.boot + rates.idle), 1e12)))
    return max(nodes * rates.per_node, round_down(slots_on_nodes))


def within_budget(job: QueuedJob, budget: JobBudget) -> JobSnapshot:
    """Return the job's snapshot with its slots cut, so that no pool gets nodes for tasks that the cap won't start."""
    snapshot = job.snapshot
    costs = (task for name, task in budget.task_costs.items() if not job.pools[name].is_ruled_out)
    more = max(map(budget.funds.tasks_at, costs), default=0)
    slots = min(budget.funds.max_slots, len(snapshot.submitted) + more)
    return snapshot._replace(slots=int(min(snapshot.slots, max(len(snapshot.running), slots))))


def assumed_seconds(snapshot: JobSnapshot, pace: Pace, now: float) -> float:
    """Until a task has finished, and with no guess, a task is taken to be as long as a wave."""
    duration = estimate(snapshot, now)
    if duration and snapshot.has_run_time:
        return duration.mean
    return min(max(pace.wave, duration.high if duration else 0), snapshot.task.timeout or math.inf)


def _owed_for_running(state: JobInPool, rates: Rates, seconds: float, now: float) -> float:
    """Return what the tasks that run in the pool will cost, beyond what has been charged for them."""
    ages = (max(0.0, now - since) for since in state.running.values())
    return rates.second * sum(max(seconds, tuning.OVERDUE_FACTOR * age) - age for age in ages)


def _work_done(
    snapshot: JobSnapshot, state: JobInPool, capacity: PoolCapacity, seconds: float, now: float
) -> tuple[float, float]:
    """Return how many tasks' worth of work the running tasks have done, on spot and on dedicated nodes.

    In doubt, work counts as done on spot.
    """
    if not state.running:
        return 0.0, 0.0
    on_dedicated = least_on_dedicated(snapshot, len(state.running), capacity.seen)
    done = sorted(min(1.0, max(0.0, now - since) / max(seconds, 1.0)) for since in state.running.values())
    return sum(done[on_dedicated:]), sum(done[:on_dedicated])


def _owed_for_nodes(
    snapshot: JobSnapshot, state: JobInPool, capacity: PoolCapacity, rates: Rates
) -> tuple[float, float]:
    """What the job's nodes will cost besides its tasks, and how many nodes it can use without a new one."""
    if capacity.pool.traits.billing is Billing.OWN_NODES:
        return 0.0, math.ceil(len(state.running) / rates.per_node)
    nodes = capacity.nodes_by_job.get(snapshot.job.uid, 0.0)
    always_there = capacity.pool.spec.min_nodes
    booting = min(capacity.seen.nodes.booting, max(0.0, nodes - len(state.running) / rates.per_node))
    owed = max(0.0, nodes - always_there) * rates.idle + booting * rates.boot / 2
    return owed, max(nodes, always_there)


def _slots_in(state: JobInPool, rates: Rates, only_min_nodes: bool = False) -> int:
    if state.pool is None:
        return 0
    nodes = state.pool.spec.min_nodes if only_min_nodes else state.pool.spec.node_limit
    return nodes * rates.per_node


class _NodeCosts(NamedTuple):
    """Prices the new nodes that more tasks would need, each with its boot, its idle time and its unfilled slots."""

    snapshot: JobSnapshot
    rates: Rates
    slots_on_nodes: float
    # The slots on the pools' `minNodes`. The pool, and not the job, pays for them while they are empty.
    min_nodes_slots: float
    max_slots: float

    def cost_of_boots(self, more_tasks: int) -> float:
        slots = min(len(self.snapshot.submitted) + more_tasks, self.max_slots)
        new_nodes = max(0, whole_nodes((slots - self.slots_on_nodes) / self.rates.per_node))
        return new_nodes * (self.rates.boot + self.rates.idle)

    def cost_of_nodes(self, more_tasks: int) -> float:
        tasks = len(self.snapshot.submitted) + more_tasks
        # The unfilled slots beside tasks that run are being charged already.
        waiting = tasks - len(self.snapshot.running)
        unfilled = 0
        if self.rates.boot and waiting and tasks > self.min_nodes_slots:
            unfilled = -tasks % self.rates.per_node
        return self.cost_of_boots(more_tasks) + unfilled * self.rates.task

    def less_new_nodes(self, left: float) -> float:
        """Return the money that remains for tasks, once the nodes for the affordable tasks are paid for."""
        task = self.rates.task
        ready = len(self.snapshot.ready)
        if not (task and self.rates.boot):
            return left
        most = int(max(0, min(ready, left / task + 1)))
        if most == ready and (not ready or ready * task + self.cost_of_nodes(ready) <= left):
            return left - self.cost_of_nodes(ready)
        tasks = bisect_right(range(1, most + 1), left, key=lambda more: more * task + self.cost_of_nodes(more))
        return min(left - self.cost_of_nodes(tasks), (tasks + 0.5) * task)
