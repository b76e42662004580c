"""What a pool is told of a job, and what it may ask for in return."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pyroaring import AbstractBitMap, FrozenBitMap

from poolkeeper.api.job import JobSpec
from poolkeeper.api.units import Resources
from poolkeeper.jobs.indexes import NO_COUNTS, NO_INDEXES, Counts
from poolkeeper.jobs.ledger import Durations, ProviderState
from poolkeeper.jobs.task import TaskSpec


class JobRef(NamedTuple):
    """One run of a job."""

    namespace: str
    name: str
    # The uid that names its cloud objects. After a restore, that is not the resource's own.
    uid: str
    rerun: int
    # When the run began, in milliseconds, or 0. After a restore from an older backup, two runs can have one number.
    began: int = 0


class Urgency(NamedTuple):
    negated_priority: int
    # The deadline in a pool that goes by deadlines, else infinity.
    due: float


class Age(NamedTuple):
    created: float
    arrival: int
    uid: str


class Rank(NamedTuple):
    """Lower goes first."""

    urgency: Urgency
    age: Age


class PlannedSlots(NamedTuple):
    """What one of a job's several pools is to do. A slot is room for one task at a time."""

    # The most tasks at once.
    total: int = 0
    # The slots that it should have nodes for. A pool that has no spot counts them all as dedicated.
    spot: int = 0
    dedicated: int = 0
    # How many tasks the job has left for each of its slots in all pools. A longer queue here would leave others idle.
    rounds: int = 0


class TryCounts(NamedTuple):
    """Of the unfinished tasks, by index."""

    failures: Counts = NO_COUNTS
    interruptions: Counts = NO_COUNTS
    # Those of `failures` that make a retry book more memory, and those that spend no retry.
    memory_failures: Counts = NO_COUNTS
    storage_faults: Counts = NO_COUNTS


class RunTimes(NamedTuple):
    """What `planning/run_times.py` estimates from. The mappings are live: don't keep them across an await."""

    finished: Durations
    # As in `Usage`.
    longest: float
    earlier: Mapping[int, float]
    sampled: Mapping[int, float]


class JobSnapshot(NamedTuple):
    """What one pool may run of a job, at one moment. A new one replaces it when anything in it changes."""

    job: JobRef
    rank: Rank
    task: TaskSpec
    # For the job's rules: order, retries, priority, suspension.
    spec: JobSpec
    # Tasks that no pool holds.
    ready: FrozenBitMap
    # How many tasks may run at once just now, and how many of them may still be claimed.
    slots: int
    free_slots: int
    # The most tasks that the pool should hold, even if it once was given more.
    max_running: float
    # It has ended, or will as soon as the pool has withdrawn it.
    over: bool
    # Something outside the job keeps it from starting tasks.
    held: bool
    # A call about it is still out, or its last read failed. It gets no claim until that is over.
    stale: bool
    # Its failures could stop it, and outnumber its successes, or it has neither. Claim little beyond what runs.
    may_hit_failure_limit: bool

    # Whether the pool was ever granted a claim, and so may hold something of the job.
    has_share: bool
    submitted: FrozenBitMap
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
    # How many more tasks `maxCost` lets it claim, and whether all of that has been spent.
    affordable: float
    # How many of its unfinished tasks the cap lets a deadline put on dedicated nodes.
    affordable_dedicated: float
    is_at_cap: bool

    @property
    def unfinished(self) -> int:
        return len(self.ready) + len(self.submitted)

    @property
    def has_run_time(self) -> bool:
        """A task has finished, or the job gives a guess."""
        return bool(self.run_times.finished.tasks or self.spec.expected_task_duration)

    def attempt(self, index: int) -> int:
        return self.tries.failures.get(index) + 1

    def has_retries_left(self, index: int, attempt: int) -> bool:
        """Whether the task goes again if this attempt fails."""
        return attempt - self.tries.storage_faults.get(index) <= self.spec.retries

    def request(self, index: int, node: Resources) -> Resources:
        """What the task's next try books, or the one that is under way."""
        return self.task.request(self.tries.memory_failures.get(index), node)

    def next_due(self, tasks: AbstractBitMap) -> AbstractBitMap:
        """Those of `tasks` that go first, lowest index first."""
        return next((due for each in self.sample if (due := tasks & each)), tasks)

    def in_turn(self) -> Iterator[int]:
        """All that are ready."""
        left = self.ready
        for each in self.sample:
            yield from left & each
            left -= each
        yield from left


class Assignment(NamedTuple):
    """What a backend is about to do for a job. Without tasks, it only asks that the ledger be saved first."""

    job: JobRef
    # Some of the offer's `ready`.
    tasks: AbstractBitMap = NO_INDEXES
    # None keeps the note as it is.
    provider_state: ProviderState | None = None
    # How many numbers it takes, from the offer's `next_serial` on.
    serials: int = 0
