"""The status of an ArrayJob."""

from typing import Literal

from poolkeeper.api.conditions import Conditions, Notice, Timestamp
from poolkeeper.api.model import Model

Phase = Literal["Queued", "Running", "Suspended", "Succeeded", "Failed"]


class TaskFailure(Model):
    """One failed try of a task, with its cause."""

    index: int
    """The task's index."""
    item: str | None = None
    """The first characters of the task's item."""
    attempt: int
    """Which try failed."""
    exit_code: int | None = None
    """The command's exit code. Absent if the command never ran, or was killed."""
    reason: str
    """Why the try failed: Error, Timeout, OOMKilled, StartFailed, StagingFailed, StorageMissing, OutputConflict or
    TooManyInterruptions."""
    message: str
    """Why the try failed, in words."""
    output: str | None = None
    """The last lines that the try printed, with Secrets' values masked."""


class UsageSummary(Model):
    """The time, memory and money that a job's tries have used."""

    median_seconds: float | None = None
    """The median run time of the tries that succeeded, to two significant digits."""
    longest_seconds: float | None = None
    """The longest run time of a try that succeeded."""
    peak_memory: int | None = None
    """The most memory that any try was seen to use, in bytes."""
    booked_memory: int | None = None
    """The memory that a task's first try books, in bytes."""
    cost: float | None = None
    """The job's cost so far, at the pools' `prices`. It is an estimate, not a bill."""
    cost_is_partial: bool | None = None
    """True if the job ran in a cloud pool while that had no prices. `cost` leaves that time out."""
    advice: str | None = None
    """A better resource request, if the usage clearly suggests one."""


class JobPoolStatus(Model):
    """The progress of a job in one of its pools."""

    name: str
    """The pool's name."""
    running: int = 0
    """Tasks that are running in this pool now."""
    queued: int = 0
    """Tasks that are assigned to this pool, and have not started."""
    succeeded: int = 0
    """Tries that succeeded in this pool."""
    failed: int = 0
    """Tasks that failed for good in this pool, and have not been rerun."""
    preemptions: int = 0
    """Tries lost to preemption or a VM fault in this pool."""
    cost: float | None = None
    """The job's cost in this pool so far, at the pool's `prices`."""
    reason: str | None = None
    """Why this pool can't take more of the job's tasks, as in the condition `Admitted`."""
    message: str | None = None
    """Why this pool can't take more of the job's tasks, in words."""
    logs: str | None = None
    """Where to find the output of the tasks that ran in this pool."""


class RecordPages(Model):
    """The records of a job's tries: the newest pages, and where the earlier ones are."""

    tries: int = 0
    """How many tries have been recorded."""
    pages: list[str] = []
    """The newest pages of records, packed."""
    first_page: int = 0
    """The number of the first page in `pages`."""
    archives: list[int] = []
    """The numbers of the ConfigMaps that hold earlier pages."""


class JobStatus(Model):
    """The progress of an ArrayJob, as the operator last saw it."""

    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    phase: Phase = "Queued"
    """Where the job stands."""
    total: int = 0
    """The number of tasks in the job."""
    succeeded: int = 0
    """Tasks that succeeded."""
    failed: int = 0
    """Tasks that failed for good."""
    running: int = 0
    """Tasks running now."""
    queued: int = 0
    """Tasks that no other count includes. In a job that was stopped, these are the tasks that never finished."""
    skipped: int | None = None
    """Tasks that can't run, because a job in `after` failed. They go on if that job is rerun."""
    published_nothing: int | None = None
    """In a job with `outputs`: tasks that succeeded, but left no file in TASK_OUTPUT."""
    preemptions: int = 0
    """Tries lost to preemption or a VM fault."""
    succeeded_indexes: str | None = None
    """The indexes of the tasks that succeeded, such as 0-77,79-412. Ends in `...` if truncated."""
    failed_indexes: str | None = None
    """The indexes of the tasks that failed for good, in the form of `succeededIndexes`."""
    skipped_indexes: str | None = None
    """The indexes of the skipped tasks, in the form of `succeededIndexes`."""
    indexes_truncated: bool | None = None
    """Set when a list of indexes was truncated. The counts are always exact."""
    recent_failures: list[TaskFailure] | None = None
    """The last few failed tries."""
    storage: str | None = None
    """In a job with `outputs`: the storage that holds its results, even if the pool's storage has changed since."""
    failed_outputs: str | None = None
    """The folder of the pool's storage that holds what each task's last failed try wrote, under the task's index."""
    usage: UsageSummary | None = None
    """The time, memory and money that the job has used."""
    pools: list[JobPoolStatus] | None = None
    """For a job with several pools: its progress in each pool."""
    rerun: int | None = None
    """The rerun that this status describes. Absent in the first run. It also rises when the operator redoes tasks."""
    rerun_time: Timestamp | None = None
    """When the job last went on after it had ended. `finishWithin` counts from then."""
    start_time: Timestamp | None = None
    """When the first task started."""
    completion_time: Timestamp | None = None
    """When the job ended."""
    deadline: Timestamp | None = None
    """`finishWithin` after the job was created, or after it was last rerun."""
    estimated_finish: Timestamp | None = None
    """When the job is expected to end. A job without a deadline has this estimate only while it runs."""
    logs: str | None = None
    """Where task output is: a folder, a Batch job, a Cloud Logging query or a selector of pods."""
    original_uid: str | None = None
    """In a job that was restored from a backup, the uid that names its cloud objects and its folder."""
    ledger: str | None = None
    """The operator's own record of the job. Don't edit or parse it."""
    records: RecordPages | None = None
    """A record of each try, for `poolkeeper tasks`. Don't edit or parse it."""
    notices: list[Notice] | None = None
    """Warnings about things that stop nothing, but may not be what you meant."""
    conditions: Conditions = []
    """`Admitted`, `Complete` and `Failed`, and conditions that say what is wrong."""
