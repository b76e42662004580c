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

# Beyond this many slots, more hardly make the slowest slot slower.
_MAX_SLOTS = 1024


class RiskProfile(NamedTuple):
    """How cautious an estimate of the work is."""

    # How many standard errors are added to the mean run time.
    standard_errors: float
    # The chance that the slowest task takes longer than is allowed for.
    risk: float
    # How far the slowest task may exceed the longest run time seen, as a multiple of that time, once one task is known.
    # The margin shrinks as more are known.
    tail_margin: float
    # The mean is lowered as if so many more tasks had taken no time.
    discount: float = 0


LIKELY = RiskProfile(0.0, 0.5, 0.0)


@dataclass(frozen=True)
class Work:
    """A job's remaining tasks, with their run times as one risk profile estimates them."""

    tasks: int
    per_node: int
    # The most tasks at once.
    max_running: int
    times: LogNormal
    risk: float
    # The run time of the longest task, or infinity if that is not known.
    longest: float
    # The remaining work, in task-seconds.
    seconds: float
    # How long the tasks that have begun may still take, and how many have not.
    begun_seconds_left: float
    tasks_not_begun: int
    # The time that one more preemption may cost.
    preemption_loss: float

    @classmethod
    def of(
        cls,
        snapshot: JobSnapshot,
        duration: TaskDuration,
        begun: Mapping[int, Begun],
        per_node: int,
        profile: RiskProfile,
    ) -> "Work":
        times = _distribution(snapshot, duration, profile)
        tasks = snapshot.unfinished
        risk = profile.risk
        slowest = max(begun.values(), default=None)
        least_done = min(begun.values(), key=lambda task: task.done, default=None)
        longest = _longest(snapshot, duration, slowest, profile)
        ends = [_seconds_left_of(task, times, risk / len(begun), longest) for task in (slowest, least_done) if task]
        # A task that has run past the mean has done no more than the mean.
        done = sum(min(task.done, times.mean) for task in begun.values())
        overhang = min(longest, times.overhang(max(1, min(snapshot.slots, tasks, _MAX_SLOTS)), risk))
        loss_without_checkpoints = max(times.mean, overhang * tuning.PREEMPTION_LOSS_SHARE)
        return cls(
            tasks=tasks,
            per_node=per_node,
            max_running=snapshot.slots,
            times=times,
            risk=risk,
            longest=longest,
            seconds=max(0.0, tasks * times.mean - done),
            begun_seconds_left=max(ends, default=0),
            tasks_not_begun=max(0, tasks - len(begun)),
            preemption_loss=min(snapshot.spec.checkpoint_every or math.inf, loss_without_checkpoints),
        )

    @property
    def nodes(self) -> float:
        return self.max_running / self.per_node

    def time_on(self, nodes: float) -> float:
        """Return the seconds until the last task ends, on this many nodes."""
        slots = min(self.max_running, self.tasks, math.floor(nodes * self.per_node))
        times = self.times
        if slots < 1:
            return math.inf
        if not self.tasks_not_begun and slots == self.tasks:
            return self.begun_seconds_left
        rounds = math.ceil(self.tasks / slots)
        in_rounds = rounds * min(self.longest, times.exceeded_by(self.risk / slots))
        overhang = min(self.longest, times.overhang(min(slots, _MAX_SLOTS), self.risk))
        # When the queue runs dry, slots that have got out of step are half through their tasks.
        out_of_step = min(1, 2 * times.variation * math.sqrt(rounds))
        already_done = min(times.mean * (1 + times.variation**2), overhang) / 2 * out_of_step
        as_a_flow = self.seconds / slots + (overhang - already_done) * (1 - 1 / slots)
        return max(self.begun_seconds_left, min(in_rounds, as_a_flow))


def _distribution(snapshot: JobSnapshot, duration: TaskDuration, profile: RiskProfile) -> LogNormal:
    """Return the distribution of run times, shifted up or down as the profile says."""
    guess = snapshot.spec.expected_task_duration or 0.0
    mean = duration.mean
    known = duration.known
    if not profile.standard_errors:
        if profile.discount and snapshot.run_times.finished.tasks:
            mean = max(mean * known / (known + profile.discount), min(guess, mean))
        return LogNormal(mean, duration.variation)
    if not known:
        return LogNormal(duration.high, tuning.UNSEEN_VARIATION)
    variation = duration.cautious.variation if snapshot.run_times.finished.tasks else tuning.UNSEEN_VARIATION
    # The more skewed the times, the likelier it is that the longest are yet to be seen.
    error = profile.standard_errors * variation * (1 + variation / 2) / math.sqrt(known)
    # The user's guess stands until the finished tasks refute it.
    is_guess_plausible = guess <= mean * math.exp(2 * error)
    mean = max(mean * math.exp(error), guess if is_guess_plausible else 0)
    return LogNormal(mean, variation * (1 + error / 2))


def _longest(snapshot: JobSnapshot, duration: TaskDuration, slowest: Begun | None, profile: RiskProfile) -> float:
    """Bound the longest run time, since a log-normal tail has no end.

    The more tasks have been seen, the less the others will exceed them.
    """
    if duration.longest:
        return duration.longest * (1 + (0.5 - profile.risk) / 2)
    if not snapshot.run_times.finished.tasks:
        return math.inf
    seen = max(snapshot.run_times.longest, slowest.at_least if slowest else 0, duration.high)
    return seen * (1 + profile.tail_margin / math.sqrt(duration.known))


def _seconds_left_of(task: Begun, times: LogNormal, risk: float, longest: float) -> float:
    total = times.exceeded_by(risk, task.at_least)
    return min(total, max(longest, tuning.OVERDUE_FACTOR * task.at_least)) - task.done


@dataclass(frozen=True)
class QueuedWork:
    """A job's work, together with the work of the earlier jobs in the queue."""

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
        after_earlier_jobs = self.ahead_node_seconds / nodes + self.work.time_on(nodes)
        beside_earlier_jobs = self.work.time_on(nodes - self.ahead_nodes)
        return min(after_earlier_jobs, beside_earlier_jobs)

    def nodes_within(self, seconds: float, max_nodes: int) -> int:
        """Return the fewest nodes that finish the work in this time, or `max_nodes + 1` if no number will do."""
        return bisect_left(range(max_nodes + 1), True, key=lambda nodes: self.time_on(nodes) <= seconds)
