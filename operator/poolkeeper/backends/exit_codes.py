"""What the launcher's own exit codes say about a try. What they mean for its task is decided in `scheduling`."""

from poolkeeper.scheduling.launcher import CONFLICT_EXIT_CODE, NOTHING_PUBLISHED_EXIT_CODE
from poolkeeper.scheduling.task import TaskSpec


def has_run_to_its_end(task: TaskSpec, exit_code: int | None) -> bool:
    """The command succeeded, and the code is only about its files. So its node works, and nothing cut it short."""
    return task.outputs is not None and exit_code in (NOTHING_PUBLISHED_EXIT_CODE, CONFLICT_EXIT_CODE)


def had_nothing_to_publish(task: TaskSpec, exit_code: int | None) -> bool:
    return task.outputs is not None and exit_code == NOTHING_PUBLISHED_EXIT_CODE
