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
# A job whose tasks fail now and then needs a longer run of failures: one that is less likely than this.
_LUCK = 1e-4
_MOST_REMEMBERED = 100
# So many of a suspect's tasks must succeed elsewhere to prove it sick, or fail there to clear it.
_VOTES = 2
# A try has got past a failure when it has run this many times as long, and at least these seconds more.
_OUTLASTS, _LEAST_LEAD = 3, 2.0
_FORGET_AFTER = 24 * 3600


class Ruling(Enum):
    COUNT = auto()
    # It is too early to tell whose fault it was.
    WAIT = auto()
    GIVE_BACK = auto()


class TaskKey(NamedTuple):
    job: JobRef
    task: int


class NodeTry(NamedTuple):
    key: TaskKey
    node: str
    started: float
    # So far, if it still runs.
    seconds: float
    has_retries_left: bool = False


@dataclass
class _NodeRecord:
    # The latest start of a try that went well.
    worked_at: float = -math.inf
    # The latest failed try of each task that it has started since, and how many tries those tasks had here.
    failures: dict[TaskKey, NodeTry] = field(default_factory=dict)
    failed_tries: int = 0
    # What it was running when its failures first looked bad. It is not suspected until those tries have ended.
    last_chances: set[TaskKey] | None = None
    seen_at: float = 0.0


@dataclass
class _JobRecord:
    succeeded_on: set[str] = field(default_factory=set)
    successes: int = 0
    # Failed tries on nodes that turned out to work.
    own_failures: int = 0
    # Where an unfinished task first failed. None once the task itself is to blame.
    failed_on: dict[int, str | None] = field(default_factory=dict)


@dataclass
class _Suspicion:
    # The tasks whose next result on another node is awaited.
    awaited: set[TaskKey] = field(default_factory=set)
    # If not, the node has failed too few tasks to be judged, and is closed only so that their retries run elsewhere.
    gives_back: bool = True
    successes: int = 0
    failures: int = 0


class NodeJudge:
    def __init__(self, pace: Pace, sick: Collection[str] = ()) -> None:
        self._pace = pace
        self.sick = set(sick)
        self._suspicions: dict[str, _Suspicion] = {}
        self._nodes: dict[str, _NodeRecord] = defaultdict(_NodeRecord)
        self._jobs: dict[JobRef, _JobRecord] = defaultdict(_JobRecord)
        self._tidied_at = -math.inf

    @property
    def suspects(self) -> Collection[str]:
        return self._suspicions.keys()

    def record_success(self, job: JobRef, task: TaskState) -> None:
        if task.node is None or task.started is None:
            return
        record = self._jobs[job]
        record.successes += 1
        record.succeeded_on.add(task.node)
        record.failed_on.pop(task.task, None)
        self._record_work(task.node, task.started)
        if self._suspicions:
            self._vote(TaskKey(job, task.task), task.node, succeeded=True)

    def _record_work(self, node: str, started: float) -> None:
        record = self._nodes[node]
        record.worked_at, record.seen_at = max(record.worked_at, started), max(record.seen_at, started)
        for failure in [each for each in record.failures.values() if self._worked_since(record, each)]:
            del record.failures[failure.key]
            self._blame_task(failure.key)
            record.failed_tries, record.last_chances = len(record.failures), None

    def _worked_since(self, record: _NodeRecord, failure: NodeTry) -> bool:
        # Tasks that are started together get slightly different times.
        return failure.started <= record.worked_at + self._pace.poll / 10

    def _blame_task(self, key: TaskKey) -> None:
        if job := self._jobs.get(key.job):
            job.own_failures += 1
            if key.task in job.failed_on:
                job.failed_on[key.task] = None

    def _record_failure(self, failure: NodeTry) -> None:
        """A try that waits for its ruling is noted again at every pass."""
        key, record = failure.key, self._nodes[failure.node]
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

    def rule(self, failed: Sequence[NodeTry], running: Sequence[NodeTry], booting: bool, now: float) -> list[Ruling]:
        """One ruling for each failed try that is not reported yet. `booting`: more nodes are about to come."""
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
        alone = sum(bool(record.failures) for record in self._nodes.values()) == 1
        on_nodes = {
            node: self._rule_on_node(node, tries, runs_by_node[node], others, booting and alone, now)
            for node, tries in by_node.items()
        }
        return [self._rule_on_try(failure, on_nodes[failure.node]) for failure in failed]

    def _has_failures(self, node: str) -> bool:
        return node in self._nodes and bool(self._nodes[node].failures)

    def _long_enough(self, record: _NodeRecord) -> float:
        longest = max((failure.seconds for failure in record.failures.values()), default=0.0)
        return _OUTLASTS * longest + max(self._pace.poll, _LEAST_LEAD)

    def _credit_long_runs(self, node: str, runs: Sequence[NodeTry]) -> None:
        long_enough = self._long_enough(self._nodes[node])
        if starts := [run.started for run in runs if run.seconds > long_enough]:
            self._record_work(node, max(starts))

    def _rule_on_node(
        self,
        node: str,
        failed: Sequence[NodeTry],
        own_runs: Sequence[NodeTry],
        other_runs: Sequence[NodeTry],
        others_to_come: bool,
        now: float,
    ) -> Ruling:
        record, suspicion = self._nodes[node], self._suspicions.get(node)
        if node in self.sick or (suspicion and suspicion.gives_back):
            return Ruling.GIVE_BACK
        jobs = {key.job for key in record.failures}
        # Failures of many jobs can't be put down to one script, so then any job's tasks will do for comparison.
        peers = jobs if len(jobs) < _LEAST_FAILED_TASKS else {*self._jobs, *(run.key.job for run in other_runs)}
        if not self._fails_too_many(record, jobs):
            retried = {failure.key for failure in failed if failure.has_retries_left} & record.failures.keys()
            never_worked = record.worked_at == -math.inf and record.failed_tries > len(record.failures)
            if retried and never_worked and not own_runs and self._others_do_better(record, peers, other_runs):
                self._suspicions[node] = _Suspicion(retried, gives_back=False)
            return Ruling.COUNT
        if not self._others_do_better(record, peers, other_runs):
            recent = any(now - failure.started < self._pace.boot for failure in failed)
            may_yet = (others_to_come and recent) or any(run.key.job in peers for run in other_runs)
            return Ruling.WAIT if may_yet else Ruling.COUNT
        running = {run.key for run in own_runs}
        record.last_chances = running if record.last_chances is None else record.last_chances & running
        if record.last_chances:
            return Ruling.WAIT
        self._suspicions[node] = _Suspicion()
        return Ruling.GIVE_BACK

    def _fails_too_many(self, record: _NodeRecord, jobs: Collection[JobRef]) -> bool:
        known = [self._jobs[job] for job in jobs if job in self._jobs]
        failures, successes = sum(job.own_failures for job in known), sum(job.successes for job in known)
        usual_rate, count = failures / (failures + successes + 1), len(record.failures)
        return count >= _LEAST_FAILED_TASKS and usual_rate**count < _LUCK

    def _others_do_better(self, record: _NodeRecord, jobs: Collection[JobRef], runs: Sequence[NodeTry]) -> bool:
        long_enough = self._long_enough(record)
        succeeded_on = (node for job in jobs if job in self._jobs for node in self._jobs[job].succeeded_on)
        return any(not self._has_failures(node) for node in succeeded_on) or any(
            run.key.job in jobs and run.seconds > long_enough for run in runs
        )

    def _rule_on_try(self, failure: NodeTry, on_its_node: Ruling) -> Ruling:
        key, failed_on = failure.key, self._jobs[failure.key.job].failed_on
        if on_its_node is Ruling.GIVE_BACK and (suspicion := self._suspicions.get(failure.node)):
            suspicion.awaited.add(key)
        elif on_its_node is Ruling.COUNT:
            self._vote(key, failure.node, succeeded=False)
            if not failure.has_retries_left:
                failed_on.pop(key.task, None)
        return on_its_node

    def _vote(self, key: TaskKey, ran_on: str, succeeded: bool) -> None:
        for node, suspicion in list(self._suspicions.items()):
            if node == ran_on or key not in suspicion.awaited:
                continue
            suspicion.awaited.remove(key)
            suspicion.successes += succeeded
            suspicion.failures += not succeeded
            if suspicion.gives_back and suspicion.successes >= _VOTES:
                self.condemn(node)
            elif suspicion.failures >= _VOTES or not (suspicion.awaited or succeeded):
                self.clear(node)
            elif not suspicion.awaited:
                # Nothing is proved, so its failures stay on record.
                del self._suspicions[node]

    def condemn(self, node: str) -> None:
        self._suspicions.pop(node, None)
        self.sick.add(node)

    def clear(self, node: str) -> None:
        for key in self._nodes[node].failures:
            self._blame_task(key)
        self.forget(node)

    def forget(self, node: str) -> None:
        self._suspicions.pop(node, None)
        self._nodes.pop(node, None)
        self.sick.discard(node)
        for job in self._jobs.values():
            job.succeeded_on.discard(node)

    def keep_only(self, jobs: Collection[JobRef], now: float) -> None:
        """`jobs` are those that can still run tasks. A suspect is let go if none of them can settle its case."""
        for job in self._jobs.keys() - jobs:
            del self._jobs[job]
        for node, suspicion in list(self._suspicions.items()):
            if not any(key.job in jobs for key in suspicion.awaited):
                del self._suspicions[node]
        if now - self._tidied_at > _FORGET_AFTER:
            self._tidied_at = now
            unseen = {node for node, record in self._nodes.items() if now - record.seen_at > _FORGET_AFTER}
            for node in unseen - self.sick - self._suspicions.keys():
                self.forget(node)
