"""How a job stands in one of its pools. None of this is stored."""

import math
from dataclasses import dataclass

from poolkeeper.api.conditions import Cause
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobSnapshot, PlannedSlots, Rank


@dataclass(slots=True, eq=False)
class JobPoolState:
    name: str
    rank: Rank
    # None while no usable pool has this name.
    pool: Pool | None = None
    # Kept until something in it changes.
    snapshot: JobSnapshot | None = None
    deadlines_first: bool = False
    # What keeps it from starting tasks here, and the terms on which that was decided.
    hold: Cause | None = None
    screened_for: object = None
    # Why it can never run here, until it or the pool is edited.
    refusal: Cause | None = None
    backend_wait: Cause | None = None
    stale: bool = False
    # In a job that is over or deleted: nothing of it runs here any more, and nothing of it is left.
    is_withdrawn: bool = False
    is_erased: bool = False
    planned: PlannedSlots | None = None
    # What a task is expected to cost here, in a job with `maxCost`. Until that is known, none starts.
    task_cost: float = math.inf

    @property
    def obstacle(self) -> Cause | None:
        return self.refusal or self.hold

    def reset(self) -> None:
        self.hold = self.screened_for = self.refusal = self.backend_wait = self.snapshot = self.planned = None
        self.stale = self.is_withdrawn = False
