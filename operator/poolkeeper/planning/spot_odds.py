"""Whether spot is worth it for a job, going by the work that it has kept and lost there."""

import math
from collections.abc import Collection

from poolkeeper.api.pool import PoolSpec
from poolkeeper.jobs.ledger import PoolUsage
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning import tuning
from poolkeeper.planning.run_times import TaskDuration


def spot_price(spec: PoolSpec) -> float:
    """As a share of the dedicated price."""
    spot, dedicated = spec.node_price(spot=True), spec.node_price(spot=False)
    return spot / dedicated if spot is not None and dedicated else tuning.USUAL_SPOT_PRICE


def slots_worth_the_risk(
    snapshot: JobSnapshot, parts: Collection[PoolUsage], duration: TaskDuration, slots: int, price: float, boot: float
) -> float:
    """How many tasks may be on spot at once. `price` is spot's, as a share of dedicated.

    Tasks that are short beside a node's life have no limit. Longer ones are a gamble: there may be only so many that
    losing them all would still leave the job hardly dearer than on dedicated nodes.
    """
    kept, lost = sum(part.spot_kept for part in parts), sum(part.spot_lost for part in parts)
    losses = sum(part.spot_losses for part in parts)
    # Most of the work is in the longer tasks.
    mean = duration.mean if duration.known else duration.high
    stake = min(
        mean * (1 + duration.variation**2) if duration.known else mean, snapshot.spec.checkpoint_every or math.inf
    )
    lives = (stake + boot) * (losses + slots) / (kept + lost + tuning.USUAL_SPOT_LIFE * slots)
    if not (losses and price) or (lives < 1 and price * _tries_a_task(lives) < 1):
        return math.inf
    gain = kept * (1 - price) - price * (lost + losses * boot)
    if gain < 0 and price * _tries_a_task(lives) >= 1:
        return 0
    all_dedicated = snapshot.run_times.finished.total + snapshot.unfinished * mean
    return max(0.0, tuning.MOST_AT_STAKE * all_dedicated + min(gain, gain / 2)) / (price * (stake + boot))


def _tries_a_task(lives: float) -> float:
    """The expected restart overhead, (e^x - 1) / x, where x is the run time over a node's mean life."""
    return math.expm1(min(lives, 50.0)) / lives


def waste(part: PoolUsage, round_of_tasks: float, boot: float) -> float:
    """The spot time that a pool has lost, over what it has kept. One more round of tasks is assumed to go well."""
    return (part.spot_lost + part.spot_losses * boot) / (part.spot_kept + round_of_tasks)
