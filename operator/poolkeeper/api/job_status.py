"""The status of an ArrayJob."""

from typing import Literal

from poolkeeper.api.conditions import Conditions, Notice, Timestamp
from poolkeeper.api.model import Model

Phase = Literal["Queued", "Running", "Suspended", "Succeeded", "Failed"]


class TaskFailure(Model):
    index: int
    """The task."""
    item: str | None = None
    """The start of its item."""
    attempt: int
    """Which try failed."""
    exit_code: int | None = None
    """Absent if the command never ran or was ended."""
    reason: str
    """Error, Timeout, OOMKilled, StartFailed, StagingFailed, StorageMissing,
    OutputConflict or TooManyInterruptions."""
    message: str
    """The cause."""
    output: str | None = None
    """The last lines that it printed, with Secrets' values masked."""


class UsageSummary(Model):
    median_seconds: float | None = None
    """Of the tries that succeeded, to two digits."""
    longest_seconds: float | None = None
    """The longest of them."""
    peak_memory: int | None = None
    """Bytes: the most that any try was seen to use."""
    booked_memory: int | None = None
    """Bytes: what a first try books."""
    cost: float | None = None
    """So far, at the pools' `prices`: an estimate, not a bill."""
    advice: str | None = None
    """A better request, if one is plain."""


class PoolPart(Model):
    name: str
    """The pool."""
    running: int = 0
    """Tasks running there now."""
    queued: int = 0
    """Tasks that it holds, and has not started."""
    succeeded: int = 0
    """Tries that succeeded there."""
    failed: int = 0
    """Tasks that failed for good there, and have not been rerun."""
    preemptions: int = 0
    """Tries lost there."""
    cost: float | None = None
    """So far, at its `prices`."""
    reason: str | None = None
    """Why it can't take more of the job, as in the condition `Admitted`."""
    message: str | None = None
    """The same in words."""
    logs: str | None = None
    """Where the output of its tasks is."""


class RecordPages(Model):
    tries: int = 0
    """How many tries have been recorded."""
    pages: list[str] = []
    """The newest records, packed."""
    first_page: int = 0
    """The number of the first of those pages."""
    archives: list[int] = []
    """The numbers of the ConfigMaps that hold earlier pages."""


class JobStatus(Model):
    observed_generation: int | None = None
    """The generation of the spec that this describes."""
    phase: Phase = "Queued"
    """Where the job stands."""
    total: int = 0
    """All tasks."""
    succeeded: int = 0
    """Tasks that succeeded."""
    failed: int = 0
    """Tasks that failed for good."""
    running: int = 0
    """Tasks running now."""
    queued: int = 0
    """All other tasks. In a job that was stopped, those that never finished."""
    skipped: int | None = None
    """Tasks that can't run, because a job in `after` failed. They go on if it is rerun."""
    published_nothing: int | None = None
    """Tasks of a job with `outputs` that succeeded, and left no file in TASK_OUTPUT."""
    preemptions: int = 0
    """Tries lost to preemption or a VM fault."""
    succeeded_indexes: str | None = None
    """Such as 0-77,79-412. Ends in `...` if cut."""
    failed_indexes: str | None = None
    """Likewise."""
    skipped_indexes: str | None = None
    """Likewise."""
    indexes_truncated: bool | None = None
    """Set when an index string was cut. The counts are always exact."""
    recent_failures: list[TaskFailure] | None = None
    """The last few failed tries."""
    storage: str | None = None
    """With `outputs`: the storage that its results are on, even if the pool has another by now."""
    failed_outputs: str | None = None
    """The folder of the pool's storage that has, under each task's index, what its last failed try wrote."""
    usage: UsageSummary | None = None
    """Time, memory and cost."""
    pools: list[PoolPart] | None = None
    """Each pool's part of a job that has several."""
    rerun: int | None = None
    """The rerun that this describes. Absent in the first run. It also rises when the operator redoes tasks."""
    start_time: Timestamp | None = None
    """When the first task started."""
    completion_time: Timestamp | None = None
    """When the job ended."""
    deadline: Timestamp | None = None
    """Creation plus `finishWithin`."""
    estimated_finish: Timestamp | None = None
    """When it should end. A job without a deadline has this only while it runs."""
    logs: str | None = None
    """Where task output is: a folder, a Batch job, a Cloud Logging query or a selector of pods."""
    original_uid: str | None = None
    """In a job that was restored from a backup, the uid that names its cloud objects and its folder."""
    ledger: str | None = None
    """The operator's own record of the job. Don't edit or parse it."""
    records: RecordPages | None = None
    """A record of each try, for `poolkeeper tasks`. Don't edit or parse it."""
    notices: list[Notice] | None = None
    """What stops nothing, but may not be what you meant."""
    conditions: Conditions = []
    """`Admitted`, `Complete`, `Failed`, and what is wrong."""
