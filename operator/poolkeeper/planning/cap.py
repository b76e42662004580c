"""What a job's `maxCost` leaves for tasks that no pool holds yet."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from poolkeeper.jobs.funds import Funds
from poolkeeper.jobs.offer import Offer
from poolkeeper.planning.run_times import TaskDuration, estimate

# What a task is taken to need until one has finished, if the job gives no guess and no shorter timeout.
_UNKNOWN_SECONDS = 3600.0
# A task that has run past the mean is expected to take this many times as long as it has so far.
_OVERDUE = 1.25


class Rates(NamedTuple):
    """What a second of one task costs in a pool."""

    # On the nodes that the next task may get, on its cheapest nodes, and on its dedicated ones.
    expected: float
    cheapest: float
    dedicated: float
    # Seconds that are paid for beside each task's own, and whether a running task is in the spend already.
    overhead: float = 0.0
    is_billed_live: bool = False


class Commitment(NamedTuple):
    """What one pool holds of a job."""

    rates: Rates
    tasks: int
    # Start times.
    running: Mapping[int, float]


class Review(NamedTuple):
    funds: Funds
    # By the order of the commitments.
    task_costs: list[float]
    # At the lowest price.
    cost_to_finish: float


def expected_duration(offer: Offer, now: float) -> TaskDuration:
    duration = estimate(offer, now)
    if duration and (offer.durations.tasks or offer.spec.expected_task_duration):
        return duration
    seconds = min(max(_UNKNOWN_SECONDS, duration.high if duration else 0), offer.task.timeout or math.inf)
    return TaskDuration(seconds, seconds)


def review(whole: Offer, cap: float, seconds: float, pools: Sequence[Commitment], now: float) -> Review:
    """`seconds` is what a task is expected to take."""
    left = cap - sum(whole.usage.spend.values())
    costs = [rates.expected * (seconds + rates.overhead) for rates, _, _ in pools]
    lowest = min(rates.cheapest * (seconds + rates.overhead) for rates, _, _ in pools)
    premium = max(rates.dedicated * (seconds + rates.overhead) for rates, _, _ in pools) - lowest
    surplus = left - whole.unfinished * lowest
    if left > 0 and not (whole.submitted or whole.durations.tasks or whole.spec.expected_task_duration):
        # One task goes even if the time that we assume is too dear, since only it can tell the real one.
        left = max(left, min((cost for cost in costs if cost), default=0.0))
    for (rates, tasks, running), cost in zip(pools, costs, strict=True):
        left -= (tasks - len(running)) * cost
        for since in running.values():
            age = max(0.0, now - since)
            left -= rates.expected * (max(seconds, _OVERDUE * age) - (age if rates.is_billed_live else 0))
    dedicated_tasks = max(0, math.floor(min(surplus / premium, 1e12))) if premium > 0 else math.inf
    return Review(Funds(left, dedicated_tasks), costs, whole.unfinished * lowest)
