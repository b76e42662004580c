"""Decides in which of its pools a job buys dedicated nodes, and divides among them what its cap can pay for."""

import math
from collections.abc import Sequence

from poolkeeper.planning.deadlines import Demand
from poolkeeper.planning.slot_sources import PoolView, SlotSource, cheapest_first


def by_role(sources: Sequence[SlotSource], has_deadline: bool) -> tuple[dict[SlotSource, float], list[SlotSource]]:
    """Split sources into the ordinary ones, with their prices, and the reserves.

    An ordinary source takes any slot that it can. A reserve is dedicated, and gets slots only as a fallback.
    """
    stand_ins = [source for source in sources if not source.is_spot and source.view.pool.spec.on_spot]
    ordinary = cheapest_first([source for source in sources if source not in stand_ins])
    first_spot = next((position for position, source in enumerate(ordinary) if source.is_spot), len(ordinary))
    behind_spot = [
        source for source in list(ordinary)[first_spot:] if not source.is_spot and source.view.pool.traits.boots
    ]
    reserves = [source for source in sources if source in stand_ins or (has_deadline and source in behind_spot)]
    reserves = [source for source in reserves if source.view.pool.spec.dedicated_limit or source.goal]
    prices = cheapest_first(reserves)
    reserves.sort(key=lambda source: (prices[source], _rank_at_same_price(source)))
    return {source: price for source, price in ordinary.items() if source not in prices}, reserves


def buy(
    reserves: Sequence[SlotSource], ordinary: Sequence[SlotSource], unmet: Demand, max_slots: int, short_for: float
) -> int:
    """Give slots to the reserves, and return how many.

    `unmet` is what the deadline lacks, and `short_for` is how long the ordinary sources have left slots unfilled.
    """
    bought = 0
    # The tasks that dedicated nodes hold are paid for first, whichever pool the slots go to now.
    affordable = unmet.affordable - sum(source.held for source in reserves)
    goals = dict.fromkeys(reserves, 0)
    for source, most_slots in _slots_to_ask_for(reserves):
        if not buys_when_short(source):
            wanted = unmet.nodes
        elif short_for >= source.view.pool.spec.spot.fallback_after:
            wanted = max_slots
        else:
            wanted = 0
        on_spot = sum(other.goal for other in ordinary if other.view.pool.name == source.view.pool.name)
        room = min(most_slots, source.view.room - on_spot)
        paid_for = max(source.held, goals[source])
        if not buys_when_short(source) and math.isfinite(affordable):
            room = min(room, _slots_within(int(affordable) + paid_for, source.view))
        # A node is paid for whole.
        lacking = math.ceil((wanted - bought) / source.view.per_node) * source.view.per_node
        more = max(0, min(lacking, max_slots - bought, room - goals[source]))
        goals[source] += more
        bought += more
        affordable -= max(0, goals[source] - paid_for)
    for source, goal in goals.items():
        source.goal = goal
    return bought


def buys_when_short(reserve: SlotSource) -> bool:
    return reserve.view.pool.spec.spot.fallback == "WhenShort"


def _slots_to_ask_for(reserves: Sequence[SlotSource]) -> list[tuple[SlotSource, int]]:
    """Return each reserve with the slots that it can give, and then those that are short of pods with all their room.

    A pod that waits costs nothing. So if no other pool can take its slot, it stays, and its node may yet come.
    """
    with_pods = (source for source in reserves if source.ceiling is not None and not source.view.pool.traits.boots)
    already_waiting_first = sorted(with_pods, key=lambda source: source.goal <= source.can_give)
    offers = [(source, source.can_give) for source in reserves]
    return offers + [(source, source.room) for source in already_waiting_first]


def _rank_at_same_price(source: SlotSource) -> tuple[bool, int, bool]:
    """A job avoids pools that other jobs' tasks fill, then those that later jobs need, and else stays where it is."""
    return source.view.unbooked <= 0, round(4 * source.view.needed_later), not source.goal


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


def _slots_within(affordable: int, view: PoolView) -> int:
    """Where nodes boot, a node's unfilled slots cost as much as tasks."""
    return affordable - affordable % view.per_node if view.pool.traits.boots else affordable
