"""Whether spot is worth it for a job, going by the work that it has kept and lost there."""

import math

from poolkeeper.jobs.ledger import Part
from poolkeeper.jobs.offer import Offer
from poolkeeper.planning.run_times import TaskDuration

# Of the dedicated price, where a pool has no prices.
USUAL_PRICE = 0.3
# How long a spot node is taken to last until losses say otherwise. This counts as one loss in every lane.
_USUAL_LIFE = 3 * 3600.0
# Spot is no gamble while a task is shorter than this many lives of a node.
_SAFE_LIVES = 1.0
# The share of the job's all-dedicated cost that a gamble may lose.
_MOST_AT_STAKE = 0.07


def lanes_worth_the_risk(offer: Offer, duration: TaskDuration, lanes: int, price: float, boot: float) -> float:
    """How many tasks may be on spot at once. `price` is spot's, as a share of dedicated.

    Tasks that are short beside a node's life have no limit. Longer ones are a gamble: there may be only so many that
    losing them all would still leave the job hardly dearer than on dedicated nodes.
    """
    parts = offer.usage.parts.values()
    kept, lost = sum(part.spot_kept for part in parts), sum(part.spot_lost for part in parts)
    losses = sum(part.spot_losses for part in parts)
    # Most of the work is in the longer tasks.
    mean = duration.mean if duration.known else duration.high
    stake = min(mean * (1 + duration.spread**2) if duration.known else mean, offer.spec.checkpoint_every or math.inf)
    lives = (stake + boot) * (losses + lanes) / (kept + lost + _USUAL_LIFE * lanes)
    if not (losses and price) or (lives < _SAFE_LIVES and price * _tries_a_task(lives) < 1):
        return math.inf
    gain = kept * (1 - price) - price * (lost + losses * boot)
    if gain < 0 and price * _tries_a_task(lives) >= 1:
        return 0
    all_dedicated = offer.durations.total + offer.unfinished * mean
    return max(0.0, _MOST_AT_STAKE * all_dedicated + min(gain, gain / 2)) / (price * (stake + boot))


def _tries_a_task(lives: float) -> float:
    """The time that a task of so many mean lives of a node takes in all, over its own."""
    return math.expm1(min(lives, 50.0)) / lives


def waste(part: Part | None, round_of_tasks: float, boot: float) -> float:
    """The spot time that a pool has lost, over what it has kept. One more round of tasks is assumed to go well."""
    return (part.spot_lost + part.spot_losses * boot) / (part.spot_kept + round_of_tasks) if part else 0.0
