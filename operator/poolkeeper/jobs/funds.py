"""What a job's `maxCost` still allows. `planning/cap.py` works it out in each plan, and each assignment lowers it."""

import math
from typing import NamedTuple


class Funds(NamedTuple):
    """The money that a job may still commit to tasks, and the limits that follow from it."""

    # Negative if the tasks that pools hold are expected to pass the cap.
    left: float = 0.0
    # How many tasks can go on dedicated nodes, and leave enough to run all the others on spot.
    dedicated_tasks: float = 0.0
    # The job's cost has reached the cap.
    is_spent: bool = False
    # The rest of the job is known to cost more than the cap leaves.
    falls_short: bool = False
    # More tasks at once would spend too much of the cap on boots and idle time.
    max_slots: float = math.inf

    def tasks_at(self, cost: float) -> float:
        """How many more tasks of this cost the job can afford. Negative if that many should be handed back."""
        if cost == 0:
            return math.inf
        return math.floor(min(self.left / cost, 1e12) + 1e-9)

    def in_tasks(self, cost: float) -> "Funds":
        """A copy with `left` as a number of tasks, so that a change too small to matter compares equal."""
        return self._replace(left=self.tasks_at(cost))

    def less(self, amount: float) -> "Funds":
        return self._replace(left=self.left - amount)


NO_FUNDS = Funds()
