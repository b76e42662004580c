"""How long a job's tasks take, as far as is known. Deadlines, the cap, backfill, waves and forecasts all ask here.

The first tasks to finish are the short ones, so those that still run, or were cut short, count too: each as long as
tasks that have come so far should take. Where the job's sample shows that time goes with the index, the tasks that are
left are judged by their neighbours in the sample, and not by those that have finished.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning import tuning
from poolkeeper.planning.lognormal import LogNormal

# Fitting looks at no more than this many of the tasks that have begun, and repeats for this many rounds.
_MAX_BEGUN_FITTED = 16
_ROUNDS_OF_FITTING = 3
_MIN_SECONDS = 1e-3


class TaskDuration(NamedTuple):
    """An estimate of the run time of a job's remaining tasks, in seconds."""

    mean: float
    # What the slower tasks take: the mean plus two standard deviations.
    high: float
    # How many tasks the estimate rests on.
    known: float = 0.0
    # The run time of the longest remaining task, where the sample tells.
    longest: float | None = None

    @property
    def variation(self) -> float:
        return (self.high - self.mean) / 2 / self.mean

    @property
    def cautious(self) -> LogNormal:
        return LogNormal(self.mean, _cautious_variation(self.variation, self.known))

    def rounds_in(self, seconds: float) -> int:
        # A rounding error mustn't leave the last round to a wave of its own.
        return max(1, int(seconds / self.mean + 1e-9))

    def idle_seconds_after(self, rounds: int) -> float:
        """How long a slot that has run this many tasks idles, on average, until the slowest slot is done."""
        return min(self.mean / 2, (self.high - self.mean) * math.sqrt(rounds))


class Begun(NamedTuple):
    """An unfinished task that has run. All in seconds."""

    # The least time that the task takes in all, and the work that it has done and not lost.
    at_least: float
    done: float


def begun_tasks(snapshot: JobSnapshot, now: float) -> dict[int, Begun]:
    """Return the unfinished tasks that have run, by index."""
    has_checkpoints = bool(snapshot.spec.checkpoint_every)
    earlier = snapshot.run_times.earlier
    begun = {index: Begun(ran, ran if has_checkpoints else 0.0) for index, ran in earlier.items()}
    for index, since in snapshot.running.items():
        age = max(0.0, now - since)
        before = earlier.get(index, 0.0)
        if has_checkpoints:
            begun[index] = Begun(before + age, before + age)
        else:
            begun[index] = Begun(max(before, age), age)
    return begun


def _cautious_variation(variation: float, known: float) -> float:
    """Widen the coefficient of variation as if one more task had varied a lot. A few may be alike by chance."""
    return math.sqrt((known * variation**2 + tuning.CAUTIOUS_VARIATION**2) / (known + 1))


def estimate(snapshot: JobSnapshot, now: float, begun: Mapping[int, Begun] | None = None) -> TaskDuration | None:
    """Estimate the run time of the job's remaining tasks. None until there is a guess or a task has run."""
    if begun is None:
        begun = begun_tasks(snapshot, now)
    bounds = sorted(task.at_least for task in begun.values())
    guess = snapshot.spec.expected_task_duration
    longest = bounds[-1] if bounds else 0.0
    if not snapshot.run_times.finished.tasks:
        # All that is known is a lower bound, and a task may well have as long to go as it has overrun.
        if guess:
            mean = max(guess, 2 * longest - guess)
            return _with_variation(mean, tuning.EARLY_VARIATION, tuning.GUESS_WEIGHT * (guess / mean) ** 2)
        return _with_variation(longest, tuning.CAUTIOUS_VARIATION, 0) if longest > 0 else None
    pooled = _fitted(snapshot, bounds)
    return _by_index_trend(snapshot, begun, pooled) or pooled


def typical_seconds(snapshot: JobSnapshot, deviations: float = 0.0) -> float | None:
    """A quick estimate, for where one is needed for every task: from the finished tasks alone, or else the guess."""
    finished = snapshot.run_times.finished
    guess = snapshot.spec.expected_task_duration
    if finished.tasks < tuning.GUESS_WEIGHT:
        return guess
    return finished.mean + deviations * finished.deviation


def _with_variation(mean: float, variation: float, known: float) -> TaskDuration:
    mean = max(mean, _MIN_SECONDS)
    return TaskDuration(mean, mean * (1 + 2 * variation), known)


def _fitted(snapshot: JobSnapshot, bounds: Sequence[float]) -> TaskDuration:
    """Fit a distribution to the finished tasks, the guess, and the sorted lower `bounds` of the unfinished tasks."""
    done = snapshot.run_times.finished
    guess = snapshot.spec.expected_task_duration or 0.0
    guessed = max(0, tuning.GUESS_WEIGHT - done.tasks) if guess else 0
    known = done.tasks + guessed
    total = done.total + guessed * guess
    squares = done.squares + guessed * guess**2
    fitted = _from_sums(known, total, squares)
    nearly_known = 0.0
    if bounds:
        subset = bounds[:: -math.ceil(len(bounds) / _MAX_BEGUN_FITTED)]
        weight = len(bounds) / len(subset)
        for _ in range(_ROUNDS_OF_FITTING):
            times = LogNormal(fitted.mean, _cautious_variation(fitted.variation, known))
            means, mean_squares = times.moments_beyond(*subset)
            fitted = _from_sums(known + len(bounds), total + weight * means, squares + weight * mean_squares)
        nearly_known = weight * sum(min(1.0, bound / fitted.mean) ** 2 for bound in subset) / 2
    min_variation = tuning.EARLY_VARIATION if done.tasks < tuning.GUESS_WEIGHT else 0
    return _with_variation(fitted.mean, max(fitted.variation, min_variation), known + nearly_known)


def _from_sums(count: float, total: float, squares: float) -> LogNormal:
    mean = max(total / count, _MIN_SECONDS)
    return LogNormal(mean, math.sqrt(max(0.0, squares / count - mean**2)) / mean)


def _by_index_trend(snapshot: JobSnapshot, begun: Mapping[int, Begun], pooled: TaskDuration) -> TaskDuration | None:
    """Interpolate the remaining tasks between their neighbours in the sample. None unless time goes with the index."""
    if not snapshot.sample:
        return None
    seen = dict(snapshot.run_times.sampled)
    fitted = pooled.cautious
    unfinished = {index: begun[index].at_least for index in snapshot.sample[-1] if index in begun and index not in seen}
    overdue = {index: least for index, least in unfinished.items() if least > pooled.mean}
    seen |= {index: fitted.moments_beyond(least)[0] for index, least in overdue.items()}
    points = sorted(seen.items())
    if not _has_trend([seconds for _, seconds in points]):
        return None
    count = total = squares = longest = 0.0
    edges = [(0, points[0][1]), *points, (snapshot.task.count, points[-1][1])]
    for (start, first), (end, last) in pairwise(edges):
        left = snapshot.ready.range_cardinality(start, end) + snapshot.submitted.range_cardinality(start, end)
        if left:
            count += left
            total += left * (first + last) / 2
            squares += left * (first**2 + first * last + last**2) / 3
            longest = max(longest, first, last)
    if not count:
        return None
    mean, variation = _from_sums(count, total, squares)
    # Each time in a trend says much about its neighbours.
    return _with_variation(mean, variation, len(points) ** 1.5)._replace(longest=longest)


def _has_trend(times: Sequence[float]) -> bool:
    """Whether neighbours are more alike than chance makes them, by von Neumann's test on ranks."""
    if len(set(times)) < 2:
        return False
    rank_of = {seconds: rank for rank, seconds in enumerate(sorted(times))}
    ranks = [rank_of[seconds] for seconds in times]
    middle = sum(ranks) / len(ranks)
    likeness = 1 - sum((a - b) ** 2 for a, b in pairwise(ranks)) / (2 * sum((rank - middle) ** 2 for rank in ranks))
    return likeness * math.sqrt(len(ranks)) > tuning.TREND_EVIDENCE
