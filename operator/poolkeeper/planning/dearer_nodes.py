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
from poolkeeper.planning.snapshot import DearerNodes, QueuedJob, SlotLimit


class _Source(NamedTuple):
    """The spot or the dedicated nodes of one pool. Where a job pays by the try, each slot counts as a node."""

    pool: Pool
    is_spot: bool
    # The job's tasks on a node, what the node costs while they run once, and its boot and idle time.
    slots: int
    round_cost: float
    overhead: float

    @property
    def task_cost(self) -> float:
        return self.round_cost / self.slots

    @property
    def is_fallback(self) -> bool:
        return self.pool.spec.on_spot and not self.is_spot


def limit(job: QueuedJob, rates: Mapping[str, Rates], unspent: float, spare: float) -> DearerNodes:
    """`unspent` is what the running tasks will leave, and `spare` what the whole job leaves on its cheapest nodes."""
    sources = sorted(_sources(job, rates), key=lambda source: source.task_cost)
    cheapest = [source for source in sources if math.isclose(source.task_cost, sources[0].task_cost)]
    if len(cheapest) == len(sources):
        return DearerNodes()
    divider = job.memory.divider
    keeps_money_back = any(not divider or divider.has_room_in(source.pool.name) for source in cheapest)
    money = spare if keeps_money_back else unspent
    limits = {}
    for source in sources[len(cheapest) :]:
        round_cost = source.round_cost
        if keeps_money_back:
            round_cost -= _fewest_tasks_on_a_node(job, source) * cheapest[0].task_cost
        slot_limit, cost = _affordable(job, source, round_cost, money)
        if slot_limit.slots * slot_limit.rounds < job.snapshot.unfinished:
            limits[source.pool.name, source.is_spot] = slot_limit
        if not _is_short(job, source):
            money -= cost
    next_choice = next((source for source in sources if not _is_short(job, source)), None)
    if next_choice and limits.get((next_choice.pool.name, next_choice.is_spot)) == SlotLimit(0, 0):
        rounds = math.ceil(job.snapshot.unfinished / next_choice.slots)
        return DearerNodes(limits, rounds * (next_choice.round_cost + next_choice.overhead))
    return DearerNodes(limits)


def _sources(job: QueuedJob, rates: Mapping[str, Rates]) -> Iterator[_Source]:
    for name, pool_rates in rates.items():
        state = job.pools[name]
        if state.pool is None or state.is_ruled_out:
            continue
        spec = state.pool.spec
        slots = pool_rates.per_node if state.pool.traits.boots else 1
        if spec.on_spot:
            yield _Source(state.pool, True, slots, pool_rates.cheapest_round, pool_rates.cheapest_overhead)
        is_for_deadline = job.deadline is not None and state.pool.traits.boots
        if spec.spot.fallback == "WhenShort" if spec.on_spot else not is_for_deadline:
            yield _Source(state.pool, False, slots, pool_rates.dedicated_round, pool_rates.dedicated_overhead)


def _is_short(job: QueuedJob, source: _Source) -> bool:
    divider = job.memory.divider
    return not source.is_fallback and divider is not None and divider.is_short(source.pool.name)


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
    # The boots of the nodes in use are paid for.
    with_new_nodes = (money + nodes_in_use * source.overhead) / (round_cost + source.overhead)
    nodes = round_down(min(money / round_cost, with_new_nodes))
    nodes = min(nodes, math.ceil(min(job.snapshot.max_running, job.snapshot.unfinished) / source.slots))
    if source.pool.traits.boots:
        nodes = min(nodes, spec.node_limit if source.is_spot else spec.dedicated_limit)
    if not nodes:
        return SlotLimit(0, 0), 0.0
    overhead = max(0, nodes - nodes_in_use) * source.overhead
    rounds = round_down((money - overhead) / (nodes * round_cost))
    return SlotLimit(nodes * source.slots, max(1, rounds)), nodes * round_cost + overhead
