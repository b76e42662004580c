"""Whether spot is worth it for a job, going by the work that it has kept and lost there."""

import math
from collections.abc import Collection

from poolkeeper.api.pool import PoolSpec
from poolkeeper.jobs.ledger import PoolUsage
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning import tuning
from poolkeeper.planning.run_times import TaskDuration


def spot_price(spec: PoolSpec) -> float:
    """Return the pool's spot price as a share of its dedicated price."""
    spot = spec.node_price(spot=True)
    dedicated = spec.node_price(spot=False)
    return spot / dedicated if spot is not None and dedicated else tuning.USUAL_SPOT_PRICE


def slots_worth_the_risk(
    snapshot: JobSnapshot, usages: Collection[PoolUsage], duration: TaskDuration, slots: int, price: float, boot: float
) -> float:
    """How many tasks may be on spot at once. `price` is spot's, as a share of dedicated.

    Tasks that are short beside a node's life have no limit. Longer ones are a gamble: there may be only so many that
    losing them all would still leave the job hardly dearer than on dedicated nodes.
    """
    kept = sum(usage.spot_kept for usage in usages)
    lost = sum(usage.spot_lost for usage in usages)
    losses = sum(usage.spot_losses for usage in usages)
    # Most of the work is in the longer tasks.
    mean = duration.mean if duration.known else duration.high
    seconds_at_risk = mean
    if duration.known:
        seconds_at_risk = mean * (1 + duration.variation**2)
    seconds_at_risk = min(seconds_at_risk, snapshot.spec.checkpoint_every or math.inf)
    # A task's time at risk, with its boot, over a spot node's mean life.
    node_lives = (seconds_at_risk + boot) * (losses + slots) / (kept + lost + tuning.USUAL_SPOT_LIFE * slots)
    if not (losses and price) or (node_lives < 1 and price * _restart_overhead(node_lives) < 1):
        return math.inf
    gain = kept * (1 - price) - price * (lost + losses * boot)
    if gain < 0 and price * _restart_overhead(node_lives) >= 1:
        return 0
    all_dedicated = snapshot.run_times.finished.total + snapshot.unfinished * mean
    acceptable_loss = max(0.0, tuning.MOST_AT_STAKE * all_dedicated + min(gain, gain / 2))
    return acceptable_loss / (price * (seconds_at_risk + boot))


def _restart_overhead(node_lives: float) -> float:
    """The expected restart overhead, (e^x - 1) / x, where x is the run time over a node's mean life."""
    return math.expm1(min(node_lives, 50.0)) / node_lives


def waste(usage: PoolUsage, round_of_tasks: float, boot: float) -> float:
    """The spot time that a pool has lost, over what it has kept. One more round of tasks is assumed to go well."""
    return (usage.spot_lost + usage.spot_losses * boot) / (usage.spot_kept + round_of_tasks)
