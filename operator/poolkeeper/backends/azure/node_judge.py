"""Tells a node that fails every task from tasks that fail on every node. No I/O.

A node becomes a suspect when it fails task after task while another node gets on with the same job. It is then closed,
and its failed tries are given back. If they succeed on other nodes it is sick. If they fail there too it is cleared.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from poolkeeper.backends.azure.task_state import TaskState
from poolkeeper.jobs.snapshot import JobRef
from poolkeeper.planning.pace import Pace

_LEAST_FAILED_TASKS = 3
# A job whose tasks fail now and then needs a longer run of failures: one whose probability is below this.
_MAX_PROBABILITY = 1e-4
_MOST_REMEMBERED = 100
# This many of a suspect's tasks must succeed elsewhere to prove it sick, or fail elsewhere to clear it.
_VOTES = 2
# A running try counts as going well once it has lasted this many times as long as the longest failed try,
# plus a poll interval or `_LEAST_LEAD_SECONDS`, whichever is longer.
_OUTLAST_FACTOR = 3
_LEAST_LEAD_SECONDS = 2.0
_FORGET_AFTER = 24 * 3600


class FailureAction(Enum):
    """What to do with a failed try."""

    # The try counts against the task's retries.
    COUNT = auto()
    # It is too early to tell whether the task or the node was at fault.
    WAIT = auto()
    # The node may be at fault, so the task runs again without using a retry.
    GIVE_BACK = auto()


class TaskKey(NamedTuple):
    """Identifies a task among those of all jobs."""

    job: JobRef
    task: int


class NodeTry(NamedTuple):
    """A running or failed try, with the node that it ran on."""

    key: TaskKey
    node: str
    started: float
    # The run time, or the run time so far if the try is still running.
    seconds: float
    has_retries_left: bool = False


@dataclass
class _NodeRecord:
    """The recent successes and failures of one node."""

    # The latest start of a try that went well.
    worked_at: float = -math.inf
    # The latest failed try of each task that the node started after `worked_at`, and how many tries of them failed.
    failures: dict[TaskKey, NodeTry] = field(default_factory=dict)
    failed_tries: int = 0
    # The tasks that the node was running when its failures first looked bad. It is not suspected until they end.
    last_chances: set[TaskKey] | None = None
    seen_at: float = 0.0


@dataclass
class _JobRecord:
    """How one job's tasks fare, as the baseline against which nodes are judged."""

    succeeded_on: set[str] = field(default_factory=set)
    successes: int = 0
    # Failed tries on nodes that turned out to work.
    own_failures: int = 0
    # The node on which each unfinished task first failed. None once the task itself is to blame.
    failed_on: dict[int, str | None] = field(default_factory=dict)


@dataclass
class _Suspect:
    """A node that is closed to tasks, and how the tasks that it failed have done on other nodes."""

    # The tasks whose next result on another node is awaited.
    awaited: set[TaskKey] = field(default_factory=set)
    # False if the node has failed too few tasks to be judged, and is closed only so that their retries run elsewhere.
    gives_back: bool = True
    successes: int = 0
    failures: int = 0


class NodeJudge:
    """Decides, for the nodes of one pool, which are suspect or sick and whether their failed tries count."""

    def __init__(self, pace: Pace, sick: Collection[str] = ()) -> None:
        self._pace = pace
        self.sick = set(sick)
        self._suspects: dict[str, _Suspect] = {}
        self._nodes: dict[str, _NodeRecord] = defaultdict(_NodeRecord)
        self._jobs: dict[JobRef, _JobRecord] = defaultdict(_JobRecord)
        self._tidied_at = -math.inf

    @property
    def suspects(self) -> Collection[str]:
        return self._suspects.keys()

    def record_success(self, job: JobRef, task: TaskState) -> None:
        if task.node is None or task.started is None:
            return
        record = self._jobs[job]
        record.successes += 1
        record.succeeded_on.add(task.node)
        record.failed_on.pop(task.task, None)
        self._record_work(task.node, task.started)
        if self._suspects:
            self._vote(TaskKey(job, task.task), task.node, succeeded=True)

    def _record_work(self, node: str, started: float) -> None:
        record = self._nodes[node]
        record.worked_at = max(record.worked_at, started)
        record.seen_at = max(record.seen_at, started)
        for failure in [failure for failure in record.failures.values() if self._worked_since(record, failure)]:
            del record.failures[failure.key]
            self._blame_task(failure.key)
            record.failed_tries = len(record.failures)
            record.last_chances = None

    def _worked_since(self, record: _NodeRecord, failure: NodeTry) -> bool:
        # Tasks that are started together get slightly different times.
        return failure.started <= record.worked_at + self._pace.poll / 10

    def _blame_task(self, key: TaskKey) -> None:
        if job := self._jobs.get(key.job):
            job.own_failures += 1
            if key.task in job.failed_on:
                job.failed_on[key.task] = None

    def _record_failure(self, failure: NodeTry) -> None:
        """A try that waits for a decision comes here again in every pass."""
        key = failure.key
        record = self._nodes[failure.node]
        record.seen_at = max(record.seen_at, failure.started)
        if self._jobs[key.job].failed_on.setdefault(key.task, failure.node) != failure.node:
            return
        if self._worked_since(record, failure):
            self._blame_task(key)
        elif record.failures.get(key) != failure:
            record.failures[key] = failure
            record.failed_tries += 1
            if len(record.failures) > _MOST_REMEMBERED:
                del record.failures[next(iter(record.failures))]

    def decide(
        self, failed: Sequence[NodeTry], running: Sequence[NodeTry], booting: bool, now: float
    ) -> list[FailureAction]:
        """Return an action for each failed try that is not reported yet. `booting`: more nodes are about to come."""
        by_node: dict[str, list[NodeTry]] = defaultdict(list)
        for failure in failed:
            self._record_failure(failure)
            by_node[failure.node].append(failure)
        runs_by_node: dict[str, list[NodeTry]] = defaultdict(list)
        for run in running:
            runs_by_node[run.node].append(run)
        for node in by_node:
            self._credit_long_runs(node, runs_by_node[node])
        # Only a node without failures of its own shows that the tasks can do better.
        others = [run for run in running if not self._has_failures(run.node)]
        only_one_node_fails = sum(bool(record.failures) for record in self._nodes.values()) == 1
        others_to_come = booting and only_one_node_fails
        actions = {
            node: self._decide_for_node(node, tries, runs_by_node[node], others, others_to_come, now)
            for node, tries in by_node.items()
        }
        return [self._record_action(failure, actions[failure.node]) for failure in failed]

    def _has_failures(self, node: str) -> bool:
        return node in self._nodes and bool(self._nodes[node].failures)

    def _long_enough(self, record: _NodeRecord) -> float:
        longest = max((failure.seconds for failure in record.failures.values()), default=0.0)
        return _OUTLAST_FACTOR * longest + max(self._pace.poll, _LEAST_LEAD_SECONDS)

    def _credit_long_runs(self, node: str, runs: Sequence[NodeTry]) -> None:
        long_enough = self._long_enough(self._nodes[node])
        if starts := [run.started for run in runs if run.seconds > long_enough]:
            self._record_work(node, max(starts))

    def _decide_for_node(
        self,
        node: str,
        failed: Sequence[NodeTry],
        own_runs: Sequence[NodeTry],
        other_runs: Sequence[NodeTry],
        others_to_come: bool,
        now: float,
    ) -> FailureAction:
        record = self._nodes[node]
        suspect = self._suspects.get(node)
        if node in self.sick or (suspect and suspect.gives_back):
            return FailureAction.GIVE_BACK
        jobs = {key.job for key in record.failures}
        peers = jobs
        if len(jobs) >= _LEAST_FAILED_TASKS:
            # Failures of many jobs can't be put down to one script, so any job's tasks will do for comparison.
            peers = {*self._jobs, *(run.key.job for run in other_runs)}
        if not self._fails_too_many(record, jobs):
            retried = {failure.key for failure in failed if failure.has_retries_left} & record.failures.keys()
            never_worked = record.worked_at == -math.inf and record.failed_tries > len(record.failures)
            if retried and never_worked and not own_runs and self._others_do_better(record, peers, other_runs):
                self._suspects[node] = _Suspect(retried, gives_back=False)
            return FailureAction.COUNT
        if not self._others_do_better(record, peers, other_runs):
            recent = any(now - failure.started < self._pace.boot for failure in failed)
            may_yet_do_better = (others_to_come and recent) or any(run.key.job in peers for run in other_runs)
            return FailureAction.WAIT if may_yet_do_better else FailureAction.COUNT
        running = {run.key for run in own_runs}
        if record.last_chances is None:
            record.last_chances = running
        else:
            record.last_chances = record.last_chances & running
        if record.last_chances:
            return FailureAction.WAIT
        self._suspects[node] = _Suspect()
        return FailureAction.GIVE_BACK

    def _fails_too_many(self, record: _NodeRecord, jobs: Collection[JobRef]) -> bool:
        known = [self._jobs[job] for job in jobs if job in self._jobs]
        failures = sum(job.own_failures for job in known)
        successes = sum(job.successes for job in known)
        usual_rate = failures / (failures + successes + 1)
        count = len(record.failures)
        return count >= _LEAST_FAILED_TASKS and usual_rate**count < _MAX_PROBABILITY

    def _others_do_better(self, record: _NodeRecord, jobs: Collection[JobRef], runs: Sequence[NodeTry]) -> bool:
        long_enough = self._long_enough(record)
        succeeded_on = (node for job in jobs if job in self._jobs for node in self._jobs[job].succeeded_on)
        if any(not self._has_failures(node) for node in succeeded_on):
            return True
        return any(run.key.job in jobs and run.seconds > long_enough for run in runs)

    def _record_action(self, failure: NodeTry, action: FailureAction) -> FailureAction:
        key = failure.key
        failed_on = self._jobs[key.job].failed_on
        if action is FailureAction.GIVE_BACK and (suspect := self._suspects.get(failure.node)):
            suspect.awaited.add(key)
        elif action is FailureAction.COUNT:
            self._vote(key, failure.node, succeeded=False)
            if not failure.has_retries_left:
                failed_on.pop(key.task, None)
        return action

    def _vote(self, key: TaskKey, ran_on: str, succeeded: bool) -> None:
        for node, suspect in list(self._suspects.items()):
            if node == ran_on or key not in suspect.awaited:
                continue
            suspect.awaited.remove(key)
            suspect.successes += succeeded
            suspect.failures += not succeeded
            if suspect.gives_back and suspect.successes >= _VOTES:
                self.condemn(node)
            elif suspect.failures >= _VOTES or not (suspect.awaited or succeeded):
                self.clear(node)
            elif not suspect.awaited:
                # Nothing is proved, so the node's failures stay on record.
                del self._suspects[node]

    def condemn(self, node: str) -> None:
        self._suspects.pop(node, None)
        self.sick.add(node)

    def clear(self, node: str) -> None:
        for key in self._nodes[node].failures:
            self._blame_task(key)
        self.forget(node)

    def forget(self, node: str) -> None:
        self._suspects.pop(node, None)
        self._nodes.pop(node, None)
        self.sick.discard(node)
        for job in self._jobs.values():
            job.succeeded_on.discard(node)

    def keep_only(self, jobs: Collection[JobRef], now: float) -> None:
        """Forget all jobs but these, which can still run tasks. A suspect that awaits none of them is reopened."""
        for job in self._jobs.keys() - jobs:
            del self._jobs[job]
        for node, suspect in list(self._suspects.items()):
            if not any(key.job in jobs for key in suspect.awaited):
                del self._suspects[node]
        if now - self._tidied_at > _FORGET_AFTER:
            self._tidied_at = now
            unseen = {node for node, record in self._nodes.items() if now - record.seen_at > _FORGET_AFTER}
            for node in unseen - self.sick - self._suspects.keys():
                self.forget(node)
