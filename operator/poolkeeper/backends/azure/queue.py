"""The tasks that a Batch pool has, whoever submitted them."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Queue:
    """Counts a Batch pool's unfinished tasks, for the autoscale formula and the watchdog."""

    # The unfinished tasks that fit a node.
    runnable: int = 0
    running: int = 0
    # The unfinished tasks that the operator submitted.
    ours: int = 0
    # The mean over all tasks, including those that are about to be submitted. None without tasks.
    slots_per_task: float | None = None
    too_large_by_job: dict[str, int] = field(default_factory=dict)

    @property
    def too_large(self) -> int:
        return sum(self.too_large_by_job.values())
