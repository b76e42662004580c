"""A job's in-memory state in one of its pools. None of this is stored."""

import math
from dataclasses import dataclass

from poolkeeper.api.conditions import Cause
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobSnapshot, PlannedSlots, Rank


@dataclass(slots=True, eq=False)
class JobPoolState:
    """Holds what admission, the planner and the backend have decided about one job in one pool."""

    # The pool's name.
    name: str
    rank: Rank
    # None while no usable pool has this name.
    pool: Pool | None = None
    # Cached until something in the snapshot changes.
    snapshot: JobSnapshot | None = None
    deadlines_first: bool = False
    # Why admission keeps the job from starting tasks here.
    wait_cause: Cause | None = None
    # The version of the pool that admission last checked the job against. None makes it check again.
    screened_for: object = None
    # Why the job can never run here, until the job or the pool is edited.
    refusal: Cause | None = None
    # Why the backend starts no more of the job's tasks.
    backend_wait: Cause | None = None
    # As `JobSnapshot.stale`.
    stale: bool = False
    # For a job that is over or deleted: whether its tries here have been ended, and whether its objects are gone.
    is_withdrawn: bool = False
    is_erased: bool = False
    planned: PlannedSlots | None = None
    # As `JobSnapshot.fair_slots`.
    fair_slots: float = math.inf
    # The slots that the job's tasks take here, where a slot holds several. None if each task takes one.
    slots_taken: int | None = None
    # The cores of those slots, when they were last counted.
    cores_taken: float = 0.0
    # What a task is expected to cost here, in a job with `maxCost`. No task starts until that is known.
    task_cost: float = math.inf

    @property
    def blocking_cause(self) -> Cause | None:
        return self.refusal or self.wait_cause

    def reset(self) -> None:
        self.wait_cause = None
        self.screened_for = None
        self.refusal = None
        self.backend_wait = None
        self.snapshot = None
        self.planned = None
        self.fair_slots = math.inf
        self.slots_taken = None
        self.cores_taken = 0.0
        self.stale = False
        self.is_withdrawn = False
