"""Decides when the waiting tasks of one template go as an ArrayJob. No I/O.

A job can't grow, and on Google each boots VMs of its own. So tasks wait for others while that costs them little: for a
moment in any case, and longer while earlier tasks of their template have yet to start.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

# Few enough that a job's status always lists its ended tasks in full.
MOST_TASKS = 5000
# Fewer tasks than this hardly fill a VM.
_FEW_TASKS = 8


class GatherTimes(NamedTuple):
    """How many seconds tasks wait for others."""

    # A pause of this length means that the engine has sent what it has.
    pause: float
    # No task waits longer than this, unless it would only wait behind earlier tasks.
    longest: float
    longest_behind_others: float

    @classmethod
    def after_pause(cls, pause: float) -> "GatherTimes":
        return cls(pause, 12 * pause, 120 * pause)


class Backlog(NamedTuple):
    """Counts the tasks of one template that are in ArrayJobs."""

    queued: int = 0
    unfinished: int = 0


@dataclass
class Gathered:
    """The tasks of one template that are in no ArrayJob yet."""

    first_at: float
    last_at: float
    ids: list[str] = field(default_factory=list)

    def add(self, task_id: str, now: float) -> None:
        self.ids.append(task_id)
        self.last_at = now

    def is_due(self, backlog: Backlog, times: GatherTimes, now: float) -> bool:
        waited = now - self.first_at
        if len(self.ids) >= MOST_TASKS or waited >= times.longest_behind_others:
            return True
        # The pools size themselves by the tasks that they see, so they must see at least half.
        hides_demand = len(self.ids) >= max(_FEW_TASKS, backlog.unfinished)
        if backlog.queued and not hides_demand:
            return False
        return now - self.last_at >= times.pause or waited >= times.longest
