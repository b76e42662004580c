"""What is left of a job, and how long that takes on a number of nodes."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from poolkeeper.jobs.offer import Offer
from poolkeeper.planning.lognormal import LogNormal
from poolkeeper.planning.observation import whole_nodes
from poolkeeper.planning.run_times import Begun, TaskDuration

_FIRST_ESTIMATES = 4
# Assumed until a task has finished.
_UNSEEN_SPREAD = 0.25
# Beyond this standard error it is cheaper to learn from a few nodes than to plan for the worst.
_MOST_ERROR = 0.5
# More lanes hardly make the slowest one slower.
_MOST_LANES = 1024
# However long a task has run, it may take this many times as long.
_OUTLASTS = 1.25
# A preemption may cost this share of the slowest task.
_SHARE_AT_STAKE = 0.4


class Caution(NamedTuple):
    # So many standard errors are added to the mean time.
    errors: float
    # The chance that the slowest task takes longer than is allowed for.
    risk: float
    # How far the slowest task may outdo those that have been seen, as a share of them after one task.
    surprise: float
    # The first estimates of the mean run high. This lowers them.
    is_modest: bool = False


LIKELY = Caution(0.0, 0.5, 0.0)


@dataclass(frozen=True)
class Work:
    tasks: int
    per_node: int
    # The most tasks at once.
    width: int
    times: LogNormal
    risk: float
    # The longest task, if that is known.
    longest: float
    # Task-seconds.
    seconds: float
    # How long the tasks that have begun may still take, and how many have not.
    slowest_begun: float
    unbegun: int
    # The time that one more preemption may cost.
    at_stake: float

    @classmethod
    def of(
        cls, offer: Offer, duration: TaskDuration, begun: Mapping[int, Begun], per_node: int, caution: Caution
    ) -> "Work":
        times, tasks = _cautious(offer, duration, caution), offer.unfinished
        risk, slowest = caution.risk, max(begun.values(), default=None)
        longest = _longest(offer, duration, slowest, caution)
        by_progress = min(begun.values(), key=lambda task: task.done, default=None)
        ends = [_left_of(task, times, risk / len(begun), longest) for task in (slowest, by_progress) if task]
        # A task that has run past the mean has done no more than the mean.
        done = sum(min(task.done, times.mean) for task in begun.values())
        overhang = min(longest, times.overhang(max(1, min(offer.lanes, tasks, _MOST_LANES)), risk))
        at_stake = min(offer.spec.checkpoint_every or math.inf, max(times.mean, overhang * _SHARE_AT_STAKE))
        seconds, unbegun = max(0.0, tasks * times.mean - done), max(0, tasks - len(begun))
        return cls(tasks, per_node, offer.lanes, times, risk, longest, seconds, max(ends, default=0), unbegun, at_stake)

    @property
    def node_seconds(self) -> float:
        return self.seconds / self.per_node

    @property
    def nodes(self) -> float:
        return self.width / self.per_node

    def time_on(self, nodes: float) -> float:
        lanes, times = min(self.width, self.tasks, math.floor(nodes * self.per_node)), self.times
        if lanes < 1:
            return math.inf
        if not self.unbegun and lanes == self.tasks:
            return self.slowest_begun
        rounds = math.ceil(self.tasks / lanes)
        in_rounds = rounds * min(self.longest, times.exceeded_by(self.risk / lanes))
        overhang = min(self.longest, times.overhang(min(lanes, _MOST_LANES), self.risk))
        # When the queue runs dry, lanes that have got out of step are half through their tasks.
        in_hand = min(times.mean * (1 + times.spread**2), overhang) / 2 * min(1, 2 * times.spread * math.sqrt(rounds))
        return max(self.slowest_begun, min(in_rounds, self.seconds / lanes + (overhang - in_hand) * (1 - 1 / lanes)))


def _cautious(offer: Offer, duration: TaskDuration, caution: Caution) -> LogNormal:
    guess, mean, known = offer.spec.expected_task_duration or 0.0, duration.mean, duration.known
    if not caution.errors:
        if caution.is_modest and offer.durations.tasks:
            mean = max(mean * known / (known + _FIRST_ESTIMATES), min(guess, mean))
        return LogNormal(mean, duration.spread)
    if not known:
        return LogNormal(duration.high, _UNSEEN_SPREAD)
    spread = duration.feared.spread if offer.durations.tasks else _UNSEEN_SPREAD
    # The more skewed the times, the likelier it is that the longest are yet to be seen.
    error = caution.errors * min(spread * (1 + spread / 2) / math.sqrt(known), _MOST_ERROR)
    # The user's guess stands until the finished tasks refute it.
    mean = max(mean * math.exp(error), guess if guess <= mean * math.exp(2 * error) else 0)
    return LogNormal(mean, spread * (1 + error / 2))


def _longest(offer: Offer, duration: TaskDuration, slowest: Begun | None, caution: Caution) -> float:
    """A log-normal tail has no end. The more tasks have been seen, the less the others will outdo them."""
    if duration.longest:
        return duration.longest * (1 + (0.5 - caution.risk) / 2)
    if not offer.durations.tasks:
        return math.inf
    seen = max(offer.usage.longest, slowest.at_least if slowest else 0, duration.high)
    return seen * (1 + caution.surprise / math.sqrt(duration.known))


def _left_of(task: Begun, times: LogNormal, risk: float, longest: float) -> float:
    total = times.exceeded_by(risk, task.at_least)
    return min(total, max(longest, _OUTLASTS * task.at_least)) - task.done


@dataclass(frozen=True)
class WorkQueue:
    """A job and the work that goes before it."""

    work: Work
    ahead_node_seconds: float = 0.0
    ahead_nodes: float = 0.0

    @property
    def nodes(self) -> int:
        return whole_nodes(self.ahead_nodes + self.work.nodes)

    def time_on(self, nodes: int) -> float:
        if nodes < 1:
            return math.inf
        if not self.ahead_nodes:
            return self.work.time_on(nodes)
        after = self.ahead_node_seconds / nodes + self.work.time_on(nodes)
        return min(after, self.work.time_on(nodes - self.ahead_nodes))

    def nodes_within(self, seconds: float, most: int) -> int:
        """`most + 1` if no number will do."""
        return bisect_left(range(most + 1), True, key=lambda nodes: self.time_on(nodes) <= seconds)
