"""What the launcher's own exit codes say about a try."""

from poolkeeper.api.units import format_duration
from poolkeeper.jobs.launcher import (
    CONFLICT_EXIT_CODE,
    NOTHING_PUBLISHED_EXIT_CODE,
    STAGING_EXIT_CODE,
    STORAGE_MISSING_EXIT_CODE,
    TIMEOUT_EXIT_CODE,
)
from poolkeeper.jobs.task import TaskSpec
from poolkeeper.jobs.task_events import Ended, Outcome

# A try that lasted this fraction of its time limit may have reached it, since a cloud may record its start late.
_CLOCK_SLACK = 0.9


def has_run_to_its_end(task: TaskSpec, exit_code: int | None) -> bool:
    """Whether the command succeeded, and the exit code is only about its files. Then the node works too."""
    return task.outputs is not None and exit_code in (NOTHING_PUBLISHED_EXIT_CODE, CONFLICT_EXIT_CODE)


def had_nothing_to_publish(task: TaskSpec, exit_code: int | None) -> bool:
    return task.outputs is not None and exit_code == NOTHING_PUBLISHED_EXIT_CODE


def read_exit_code(ended: Ended, task: TaskSpec, pool_has_storage: bool) -> tuple[Ended, bool]:
    """Interprets the launcher's exit codes. Returns the corrected event, and whether the try had nothing to publish."""
    if not ended.exit_code:
        return ended, False
    if ended.exit_code == STORAGE_MISSING_EXIT_CODE and (task.needs_launcher or pool_has_storage):
        message = "the pool's storage was not mounted on its node"
        return ended._replace(outcome=Outcome.STORAGE_MISSING, exit_code=None, message=message), False
    if not task.needs_launcher:
        return ended, False
    if ended.exit_code == TIMEOUT_EXIT_CODE and _may_have_run_out_of_time(ended, task):
        message = f"ran past taskTimeout of {format_duration(task.timeout or 0)}"
        return ended._replace(outcome=Outcome.TIMEOUT, exit_code=None, message=message), False
    if ended.exit_code == STAGING_EXIT_CODE:
        message = "its files or outputs could not be staged"
        return ended._replace(outcome=Outcome.STAGING_FAILED, exit_code=None, message=message), False
    if ended.exit_code == CONFLICT_EXIT_CODE and task.outputs is not None:
        message = "another task writes other bytes to one of its paths"
        return ended._replace(outcome=Outcome.OUTPUT_CONFLICT, exit_code=None, message=message), False
    if had_nothing_to_publish(task, ended.exit_code):
        return ended._replace(outcome=Outcome.SUCCEEDED, exit_code=0, message=""), True
    return ended, False


def _may_have_run_out_of_time(ended: Ended, task: TaskSpec) -> bool:
    """If the try can't have reached its time limit, the exit code is the command's own."""
    if not (task.timeout and task.needs_storage):
        return False
    return ended.seconds is None or ended.seconds >= task.timeout * _CLOCK_SLACK
