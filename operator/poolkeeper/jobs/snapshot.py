"""What a pool is told of a job, and what it may ask for in return."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pyroaring import AbstractBitMap, FrozenBitMap

from poolkeeper.api.job import JobSpec
from poolkeeper.api.units import Resources
from poolkeeper.jobs.indexes import NO_COUNTS, NO_INDEXES, Counts
from poolkeeper.jobs.ledger import Durations, ProviderState
from poolkeeper.jobs.task import TaskSpec


class JobRef(NamedTuple):
    """Identifies one run of a job."""

    namespace: str
    name: str
    # The uid that names the job's cloud objects. After a restore, that is not the resource's own.
    uid: str
    rerun: int
    # When the run began, in milliseconds, or 0. After a restore from an older backup, two runs can have one number.
    began: int = 0


class Standing(NamedTuple):
    """Orders the owners of a namespace's jobs by their recent use. Lower goes first. See `planning/fair_share.py`."""

    level: float = -math.inf
    # Numbers the owners in the order in which they were first seen.
    owner: int = 0


class Urgency(NamedTuple):
    """Orders jobs by priority, then by their owners' standing, and then by deadline. Lower goes first."""

    negated_priority: int
    standing: Standing
    # The deadline in a pool that goes by deadlines, else infinity.
    due: float


class Age(NamedTuple):
    """Orders jobs of equal urgency, oldest first."""

    created: float
    arrival: int
    uid: str


class Rank(NamedTuple):
    """Gives a job's place in a pool's queue. Lower goes first."""

    urgency: Urgency
    age: Age


class PlannedSlots(NamedTuple):
    """Says how many slots the planner gives a job in one of its several pools. A slot runs one task at a time."""

    # The most tasks at once.
    total: int = 0
    # The slots that the pool should have nodes for. A pool that has no spot counts them all as dedicated.
    spot: int = 0
    dedicated: int = 0
    # How many tasks the job has left for each of its slots in all pools. A longer queue here would leave others idle.
    rounds: int = 0
    # This pool's part of the tasks that the job's cap lets run on dedicated nodes.
    affordable_dedicated: float = math.inf


class TryCounts(NamedTuple):
    """Counts the failures and interruptions of each unfinished task."""

    failures: Counts = NO_COUNTS
    interruptions: Counts = NO_COUNTS
    # The part of `failures` that makes a retry book more memory, and the part that uses up no retry.
    memory_failures: Counts = NO_COUNTS
    storage_faults: Counts = NO_COUNTS


class RunTimes(NamedTuple):
    """Holds what `planning/run_times.py` estimates from. The mappings are live: don't keep them across an await."""

    finished: Durations
    # These three are the fields of `Usage` with the same names.
    longest: float
    earlier: Mapping[int, float]
    sampled: Mapping[int, float]


class JobSnapshot(NamedTuple):
    """Says what one pool may run of a job, at one moment. A new snapshot replaces it when anything in it changes."""

    job: JobRef
    rank: Rank
    task: TaskSpec
    # For the job's rules: order, retries, priority, suspension.
    spec: JobSpec
    # Tasks that no pool holds.
    ready: FrozenBitMap
    # How many tasks may run at once just now, and how many more may be assigned.
    slots: int
    free_slots: int
    # The most tasks that the pool should hold, even if it once was given more.
    max_running: float
    # The slots that are the job's fair share of the pool. It gets more only if no other job can use them.
    fair_slots: float
    # The job may be told at any time to hand back queued tasks, because of its other pools, a cap or a quota.
    may_hand_back_tasks: bool
    # A BatchQuota's `maxCores` limits `slots`, so another job may be waiting for this job's cores.
    is_held_by_quota: bool
    # The job has ended, or will as soon as the pool has withdrawn it.
    over: bool
    # Something outside the job keeps it from starting tasks.
    held: bool
    # A call about the job is still in flight, or its last read failed. No tasks are assigned until that is over.
    stale: bool
    # The job may still hit `maxFailedTasks`, and has no more successes than failures. Submit small batches, so that a
    # broken script is found early.
    may_hit_failure_limit: bool

    # Whether the pool ever had an assignment, and so may hold something of the job.
    has_share: bool
    submitted: FrozenBitMap
    # The tasks of `cancelIndexes`. The pool ends those that it holds, and reports them as `Returned`.
    to_cancel: AbstractBitMap
    # Start times, by index.
    running: Mapping[int, float]
    provider_state: ProviderState
    next_serial: int

    has_started: bool
    succeeded: int
    tries: TryCounts
    run_times: RunTimes

    # Rounds of tasks that go before all others. See `sample.py`.
    sample: Sequence[FrozenBitMap]
    # A job in `after` has yet to release some of its tasks.
    awaits_more_tasks: bool
    # None in a job that has one pool.
    planned: PlannedSlots | None
    # How many more tasks the job's cap allows to be assigned.
    affordable: float
    # How many of the unfinished tasks may go on dedicated nodes for a deadline, within the cap.
    affordable_dedicated: float
    # The job's cost has reached its cap: `maxCost`, or its part of a budget.
    is_at_cap: bool

    @property
    def unfinished(self) -> int:
        return len(self.ready) + len(self.submitted)

    @property
    def owner(self) -> int:
        """Tells the job's owner from the namespace's other owners."""
        return self.rank.urgency.standing.owner

    @property
    def has_run_time(self) -> bool:
        """Whether a task has finished, or the spec gives `expectedTaskDuration`."""
        return bool(self.run_times.finished.tasks or self.spec.expected_task_duration)

    def attempt(self, index: int) -> int:
        return self.tries.failures.get(index) + 1

    def has_retries_left(self, index: int, attempt: int) -> bool:
        """Whether the task is retried if this attempt fails."""
        return attempt - self.tries.storage_faults.get(index) <= self.spec.retries

    def request(self, index: int, node: Resources) -> Resources:
        """What the task's next try books, or the one that is under way."""
        return self.task.request(self.tries.memory_failures.get(index), node)

    def next_due(self, tasks: AbstractBitMap) -> AbstractBitMap:
        """The part of `tasks` that goes first: those in the earliest round of the sample, or else all."""
        return next((due for sample_round in self.sample if (due := tasks & sample_round)), tasks)

    def in_turn(self) -> Iterator[int]:
        """Yields all ready tasks in the order in which they should start."""
        left = self.ready
        for sample_round in self.sample:
            yield from left & sample_round
            left -= sample_round
        yield from left


class Assignment(NamedTuple):
    """Says what a backend is about to do for a job. Without tasks, it only asks that the ledger be saved first."""

    job: JobRef
    # A subset of the snapshot's `ready`.
    tasks: AbstractBitMap = NO_INDEXES
    # None keeps the provider state as it is.
    provider_state: ProviderState | None = None
    # How many serial numbers the assignment takes, from the snapshot's `next_serial` on.
    serials: int = 0
