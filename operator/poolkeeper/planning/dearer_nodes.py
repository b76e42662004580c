"""Limits a capped job with several pools on the nodes that cost more than its cheapest ones.

While the cheapest nodes can be had, dearer ones get only the money that the rest of the job won't need there.
During a shortage they may have all of it. Dedicated nodes for a deadline are limited by `cap` instead.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from poolkeeper.jobs.pool import Pool
from poolkeeper.planning.observation import round_down
from poolkeeper.planning.rates import Rates
from poolkeeper.planning.snapshot import DearerNodes, JobBudget, QueuedJob, SlotLimit


class _Source(NamedTuple):
    """The spot or the dedicated nodes of one pool. Where a job pays by the try, each slot counts as a node."""

    pool: Pool
    is_spot: bool
    # The job's tasks on a node, what the node costs while they run once, and its boot and idle time.
    slots: int
    round_cost: float
    overhead: float
    boot_share: float

    @property
    def task_cost(self) -> float:
        return self.round_cost / self.slots

    @property
    def is_fallback(self) -> bool:
        return self.pool.spec.on_spot and not self.is_spot


def limit(job: QueuedJob, budget: JobBudget, rates: Mapping[str, Rates], unspent: float, spare: float) -> DearerNodes:
    """`unspent` is what the running tasks will leave, and `spare` what the whole job leaves on its cheapest nodes."""
    sources = sorted(_sources(job, rates), key=lambda source: source.task_cost)
    cheapest = [source for source in sources if math.isclose(source.task_cost, sources[0].task_cost)]
    if len(cheapest) == len(sources):
        return DearerNodes()
    divider = job.memory.divider
    keeps_money_back = any(not (divider and divider.lacks_nodes_in(source.pool.name)) for source in cheapest)
    money = spare if keeps_money_back else unspent
    # The money goes in the order in which the job takes nodes, and a fallback comes last whatever it costs.
    dearer = sorted(sources[len(cheapest) :], key=lambda source: source.is_fallback)
    limits = {}
    for source in dearer:
        round_cost = source.round_cost
        if keeps_money_back:
            round_cost -= _fewest_tasks_on_a_node(job, source) * cheapest[0].task_cost
        for_source = money if can_pay_in(source.pool.name, job, budget) else 0.0
        slot_limit, cost = _affordable(job, source, round_cost, for_source)
        if slot_limit.slots * slot_limit.rounds < job.snapshot.unfinished:
            limits[source.pool.name, source.is_spot] = slot_limit
        if not _lacks_nodes(job, source):
            money -= cost
    choices = [source for source in (*cheapest, *dearer) if not _lacks_nodes(job, source)]
    if choices and all(limits.get((source.pool.name, source.is_spot)) == SlotLimit(0, 0) for source in choices):
        next_choice = choices[0]
        rounds = math.ceil(job.snapshot.unfinished / next_choice.slots)
        return DearerNodes(limits, rounds * (next_choice.round_cost + next_choice.overhead))
    if choices and not keeps_money_back:
        # Tasks that only probe for the end of a shortage must not hold the money for nodes that can be had.
        for source in sources:
            if _gives_no_node(job, source) and money < source.round_cost + source.overhead:
                limits[source.pool.name, source.is_spot] = SlotLimit(0, 0)
    return DearerNodes(limits)


def can_pay_in(name: str, job: QueuedJob, budget: JobBudget) -> bool:
    """The money for the tasks that wait in other pools counts too, since those tasks may move here."""
    movable = sum(
        (state.held - len(state.running)) * budget.task_costs.get(other, 0.0)
        for other, state in job.pools.items()
        if other != name
    )
    return budget.funds.less(-movable).tasks_at(budget.task_costs.get(name, math.inf)) + job.pools[name].held >= 1


def _sources(job: QueuedJob, rates: Mapping[str, Rates]) -> Iterator[_Source]:
    for name, pool_rates in rates.items():
        state = job.pools[name]
        if state.pool is None or state.is_ruled_out:
            continue
        spec = state.pool.spec
        slots = pool_rates.per_node if state.pool.traits.boots else 1
        boot_share = pool_rates.boot_share
        if spec.on_spot:
            yield _Source(state.pool, True, slots, pool_rates.cheapest_round, pool_rates.cheapest_overhead, boot_share)
        is_for_deadline = job.deadline is not None and state.pool.traits.boots
        takes_dedicated = spec.spot.fallback == "WhenShort" if spec.on_spot else not is_for_deadline
        if takes_dedicated:
            overhead = pool_rates.dedicated_overhead
            yield _Source(state.pool, False, slots, pool_rates.dedicated_round, overhead, boot_share)


def _lacks_nodes(job: QueuedJob, source: _Source) -> bool:
    divider = job.memory.divider
    return not source.is_fallback and divider is not None and divider.lacks_nodes_in(source.pool.name)


def _gives_no_node(job: QueuedJob, source: _Source) -> bool:
    divider = job.memory.divider
    return divider is not None and _lacks_nodes(job, source) and not any(divider.working_in(source.pool.name))


def _fewest_tasks_on_a_node(job: QueuedJob, source: _Source) -> float:
    """The slots that `parallelism` leaves over go to the dearest node."""
    snapshot = job.snapshot
    return min(snapshot.max_running, snapshot.unfinished) % source.slots or source.slots


def _affordable(job: QueuedJob, source: _Source, round_cost: float, money: float) -> tuple[SlotLimit, float]:
    """Return the slots that `money` pays for, and the cost of running a task on each."""
    spec = source.pool.spec
    state = job.pools[source.pool.name]
    planned = job.memory.slots.get(source.pool.name)
    slots_in_use = min(state.held, planned.spot if source.is_spot else planned.dedicated) if planned else 0
    nodes_in_use = math.ceil(slots_in_use / source.slots)
    money = min(max(0.0, money), 1e12 * round_cost)
    nodes_at_work = min(nodes_in_use, math.ceil(len(state.running) / source.slots))
    boot = source.overhead * source.boot_share

    def with_boots_paid(paid: int) -> int:
        return round_down((money + paid * boot) / (round_cost + source.overhead))

    # A boot that is being charged must not lose the job its node, nor pay for another one.
    nodes = max(min(nodes_in_use, with_boots_paid(nodes_in_use)), with_boots_paid(nodes_at_work))
    nodes = min(nodes, round_down(money / (round_cost + source.overhead - boot)))
    nodes = min(nodes, math.ceil(min(job.snapshot.max_running, job.snapshot.unfinished) / source.slots))
    if source.pool.traits.boots:
        nodes = min(nodes, spec.node_limit if source.is_spot else spec.dedicated_limit)
    if not nodes:
        return SlotLimit(0, 0), 0.0
    overhead = nodes * source.overhead - min(nodes, nodes_at_work) * boot
    rounds = round_down((money - overhead) / (nodes * round_cost))
    return SlotLimit(nodes * source.slots, max(1, rounds)), nodes * round_cost + overhead
