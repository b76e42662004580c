"""What is left of a job, and how long that takes on a number of nodes."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning import tuning
from poolkeeper.planning.lognormal import LogNormal
from poolkeeper.planning.observation import whole_nodes
from poolkeeper.planning.run_times import Begun, TaskDuration

# More slots hardly make the slowest one slower.
_MOST_SLOTS = 1024


class RiskProfile(NamedTuple):
    """How cautious an estimate of the work is."""

    # So many standard errors are added to the mean time.
    errors: float
    # The chance that the slowest task takes longer than is allowed for.
    risk: float
    # How far the slowest task may outdo those that have been seen, as a share of them after one task.
    surprise: float
    # The mean is lowered as if so many more tasks had taken no time.
    discount: float = 0


LIKELY = RiskProfile(0.0, 0.5, 0.0)


@dataclass(frozen=True)
class Work:
    tasks: int
    per_node: int
    # The most tasks at once.
    max_running: int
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
        cls,
        snapshot: JobSnapshot,
        duration: TaskDuration,
        begun: Mapping[int, Begun],
        per_node: int,
        profile: RiskProfile,
    ) -> "Work":
        times, tasks = _cautious(snapshot, duration, profile), snapshot.unfinished
        risk, slowest = profile.risk, max(begun.values(), default=None)
        longest = _longest(snapshot, duration, slowest, profile)
        by_progress = min(begun.values(), key=lambda task: task.done, default=None)
        ends = [_left_of(task, times, risk / len(begun), longest) for task in (slowest, by_progress) if task]
        # A task that has run past the mean has done no more than the mean.
        done = sum(min(task.done, times.mean) for task in begun.values())
        overhang = min(longest, times.overhang(max(1, min(snapshot.slots, tasks, _MOST_SLOTS)), risk))
        at_stake = min(snapshot.spec.checkpoint_every or math.inf, max(times.mean, overhang * tuning.SHARE_AT_STAKE))
        seconds, unbegun = max(0.0, tasks * times.mean - done), max(0, tasks - len(begun))
        return cls(
            tasks, per_node, snapshot.slots, times, risk, longest, seconds, max(ends, default=0), unbegun, at_stake
        )

    @property
    def nodes(self) -> float:
        return self.max_running / self.per_node

    def time_on(self, nodes: float) -> float:
        slots, times = min(self.max_running, self.tasks, math.floor(nodes * self.per_node)), self.times
        if slots < 1:
            return math.inf
        if not self.unbegun and slots == self.tasks:
            return self.slowest_begun
        rounds = math.ceil(self.tasks / slots)
        in_rounds = rounds * min(self.longest, times.exceeded_by(self.risk / slots))
        overhang = min(self.longest, times.overhang(min(slots, _MOST_SLOTS), self.risk))
        # When the queue runs dry, slots that have got out of step are half through their tasks.
        in_hand = (
            min(times.mean * (1 + times.variation**2), overhang) / 2 * min(1, 2 * times.variation * math.sqrt(rounds))
        )
        return max(self.slowest_begun, min(in_rounds, self.seconds / slots + (overhang - in_hand) * (1 - 1 / slots)))


def _cautious(snapshot: JobSnapshot, duration: TaskDuration, profile: RiskProfile) -> LogNormal:
    guess, mean, known = snapshot.spec.expected_task_duration or 0.0, duration.mean, duration.known
    if not profile.errors:
        if profile.discount and snapshot.run_times.finished.tasks:
            mean = max(mean * known / (known + profile.discount), min(guess, mean))
        return LogNormal(mean, duration.variation)
    if not known:
        return LogNormal(duration.high, tuning.UNSEEN_VARIATION)
    variation = duration.feared.variation if snapshot.run_times.finished.tasks else tuning.UNSEEN_VARIATION
    # The more skewed the times, the likelier it is that the longest are yet to be seen.
    error = profile.errors * variation * (1 + variation / 2) / math.sqrt(known)
    # The user's guess stands until the finished tasks refute it.
    mean = max(mean * math.exp(error), guess if guess <= mean * math.exp(2 * error) else 0)
    return LogNormal(mean, variation * (1 + error / 2))


def _longest(snapshot: JobSnapshot, duration: TaskDuration, slowest: Begun | None, profile: RiskProfile) -> float:
    """A log-normal tail has no end. The more tasks have been seen, the less the others will outdo them."""
    if duration.longest:
        return duration.longest * (1 + (0.5 - profile.risk) / 2)
    if not snapshot.run_times.finished.tasks:
        return math.inf
    seen = max(snapshot.run_times.longest, slowest.at_least if slowest else 0, duration.high)
    return seen * (1 + profile.surprise / math.sqrt(duration.known))


def _left_of(task: Begun, times: LogNormal, risk: float, longest: float) -> float:
    total = times.exceeded_by(risk, task.at_least)
    return min(total, max(longest, tuning.OVERDUE_FACTOR * task.at_least)) - task.done


@dataclass(frozen=True)
class QueuedWork:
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
