"""Compares Azure's samples of a pool's queue with what the operator has seen of it. No I/O."""

import math
from collections import deque
from typing import NamedTuple

from poolkeeper.planning.pace import Pace

# A formula that reads Azure's samples. It is only evaluated, never applied.
PROBE = """\
coverage = $PendingTasks.GetSamplePercent(TimeInterval_Minute * 5);
tasks = max(0, $PendingTasks.GetSample(1));
"""


class _TaskCount(NamedTuple):
    """The number of runnable tasks that the operator saw at one time."""

    at: float
    runnable_tasks: int


class Sampling:
    """Detects that Azure has stopped sampling a pool's tasks, or counts tasks that don't exist.

    One odd reading can be a delay or a short task, so only two in a row count.
    """

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._seen: deque[_TaskCount] = deque()
        self._read_at = -math.inf
        self._empty_readings = self._last_excess = 0
        self.stopped = False
        # Tasks in the samples that no active job could run.
        self.excess = 0

    def record_tasks(self, count: int, now: float) -> None:
        self._seen.append(_TaskCount(now, count))
        # Keep the counts as far back as Azure's newest sample may have been taken.
        while self._seen[0].at < now - self._pace.evaluation - self._pace.sample_lag:
            self._seen.popleft()

    def is_due(self, now: float) -> bool:
        return now - self._read_at >= self._pace.evaluation

    def record_reading(self, results: str, now: float) -> None:
        """`results` is what Azure returned for evaluating `PROBE`."""
        self._read_at = now
        values = {name: value for name, _, value in (pair.partition("=") for pair in results.split(";"))}
        if "tasks" not in values:
            return
        if float(values["coverage"]):
            excess = max(0, round(float(values["tasks"])) - max(seen.runnable_tasks for seen in self._seen))
            self.excess = min(excess, self._last_excess)
            self._last_excess = excess
            self._empty_readings = 0
            self.stopped = False
        else:
            self._empty_readings += 1
            self.stopped = self.stopped or self.needs_restart

    @property
    def needs_restart(self) -> bool:
        return self._empty_readings >= 2

    def formula_sent(self) -> None:
        """A new formula may have emptied Azure's history of samples."""
        self._empty_readings = 0

    def nothing_to_sample(self) -> None:
        self._empty_readings = 0
        self.stopped = False
