"""Divides the dedicated tasks that a job's cap can pay for among the job's pools."""

import math
from collections.abc import Sequence

from poolkeeper.planning.slot_sources import PoolView, SlotSource


def count_held(sources: Sequence[SlotSource], held: int) -> None:
    """A queued task may go to either kind of node. So every task without a spot slot counts."""
    *spot, dedicated = sources
    dedicated.held = dedicated.supply.busy
    if dedicated.given or dedicated.supply.busy:
        dedicated.held = max(dedicated.held, held - sum(max(source.given, source.supply.busy) for source in spot))


def divide_by_pool(reserves: Sequence[SlotSource], affordable: float) -> dict[str, int]:
    """Divide the dedicated tasks that the cap can pay for by pool, or each pool would queue them all."""
    if math.isinf(affordable):
        return {}
    least = {source: max(source.goal, source.held) for source in reserves}
    spare = max(0, int(affordable) - sum(least.values()))
    goals = max(1, sum(source.goal for source in reserves))
    return {source.view.pool.name: tasks + spare * source.goal // goals for source, tasks in least.items()}


def slots_within(affordable: int, view: PoolView) -> int:
    """Where nodes boot, a node's unfilled slots cost as much as tasks."""
    return affordable - affordable % view.per_node if view.pool.traits.boots else affordable
