"""What the launcher's own exit codes say about a try."""

from poolkeeper.scheduling.facts import Ended, Outcome
from poolkeeper.scheduling.launcher import CONFLICT_EXIT_CODE, NOTHING_PUBLISHED_EXIT_CODE, STAGING_EXIT_CODE
from poolkeeper.scheduling.task import TaskSpec


def has_run_to_its_end(task: TaskSpec, exit_code: int | None) -> bool:
    """The command succeeded, and the code is only about its files. So its node works, and nothing cut it short."""
    return task.outputs is not None and exit_code in (NOTHING_PUBLISHED_EXIT_CODE, CONFLICT_EXIT_CODE)


def had_nothing_to_publish(task: TaskSpec, exit_code: int | None) -> bool:
    return task.outputs is not None and exit_code == NOTHING_PUBLISHED_EXIT_CODE


def read_exit_code(ended: Ended, task: TaskSpec) -> tuple[Ended, bool]:
    """The try as it was, given the launcher's own exit codes, and whether it succeeded with nothing to publish."""
    if ended.exit_code is None or not task.needs_launcher:
        return ended, False
    if ended.exit_code == STAGING_EXIT_CODE:
        message = "its files or outputs could not be staged"
        return ended._replace(outcome=Outcome.STAGING_FAILED, exit_code=None, message=message), False
    if ended.exit_code == CONFLICT_EXIT_CODE and task.outputs is not None:
        message = "another task writes other bytes to one of its paths"
        return ended._replace(outcome=Outcome.OUTPUT_CONFLICT, exit_code=None, message=message), False
    if had_nothing_to_publish(task, ended.exit_code):
        return ended._replace(outcome=Outcome.SUCCEEDED, exit_code=0, message=""), True
    return ended, False
