"""Reads back from a Batch job which tries it holds."""

from pyroaring import BitMap

from poolkeeper.backends.google import launcher, names
from poolkeeper.backends.google.sdk import events
from poolkeeper.backends.google.sdk.events import Message
from poolkeeper.backends.google.states import BatchJob, SentWave
from poolkeeper.backends.history import RunId

# Variables that tell the runs of a job apart. Each is left out where it is 0.
RERUN = "POOLKEEPER_RERUN"
RUN_BEGAN = "POOLKEEPER_RUN_BEGAN"


def batch_job(job: Message) -> BatchJob:
    """Read a Batch job, and compute its digest if it has no digest label.

    An earlier release set no such label, and a job's own labels may leave no room for it.
    """
    digest = job.labels.get(names.DIGEST_KEY, "")
    if not digest and (tries := _tries_of(job)):
        digest = names.wave_digest(*tries)
    return events.batch_job(job, digest)


def sent_wave(job: Message) -> SentWave | None:
    _, _, number = job.name.rpartition("-")
    if not number.isdecimal():
        return None
    tries = _tries_of(job)
    if tries is None:
        return None
    return SentWave(int(number), *tries, batch_job(job))


def _tries_of(job: Message) -> tuple[RunId, int, BitMap] | None:
    """The run, the attempt and the tasks. None for a Batch job that only has our labels, such as a user's copy."""
    try:
        [group] = job.task_groups
        variables = group.task_spec.environment.variables
        run = RunId(int(variables.get(RERUN, "0")), int(variables.get(RUN_BEGAN, "0")))
        return run, int(variables.get("TASK_ATTEMPT", "")), _indexes_of(group)
    except (ValueError, IndexError, OverflowError):
        return None


def _indexes_of(group: Message) -> BitMap:
    if group.task_environments:
        return BitMap([int(environment.variables.get("TASK_INDEX", "")) for environment in group.task_environments])
    runnable = group.task_spec.runnables[-1]
    return launcher.indexes_in(runnable.script.text or runnable.container.commands[1])
