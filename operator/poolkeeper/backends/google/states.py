"""What Google says of its jobs, tasks and quotas, as plain values."""

from collections.abc import Mapping, Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from pyroaring import AbstractBitMap

from poolkeeper.backends.history import RunId

# Exit codes that Batch gives a try.
UNKNOWN_CAUSE = 50000
PREEMPTED = 50001
TIMED_OUT = 50005
# A VM timeout: the VM stopped reporting, because its host failed or a task took all its memory.
VM_SILENT = 50002
NEVER_THE_TASKS_FAULT = (PREEMPTED, 50003, 50004, 50006)
VM_FAULTS = (VM_SILENT, *NEVER_THE_TASKS_FAULT)


class BatchJobState(Enum):
    """The states of a Batch job that the backend tells apart. Several of Google's states can map to one."""

    # The Batch job has no VM yet.
    QUEUED = auto()
    # Scheduled, running, or in a state that is new to us.
    ACTIVE = auto()
    # The Batch job is being cancelled or deleted.
    STOPPING = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    CANCELLED = auto()


ENDED = (BatchJobState.SUCCEEDED, BatchJobState.FAILED, BatchJobState.CANCELLED)


class BatchTaskState(StrEnum):
    """The states by which a Batch job's tasks can be listed."""

    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    ANY = ""


class Shortage(NamedTuple):
    """Google's report that it couldn't create a wave's VMs, for lack of quota or of machines."""

    time: float
    text: str
    # The quota that ran out. None if the zones ran out of machines.
    metric: str | None = None
    limit: float | None = None
    # The fraction of the wave's VMs that the quota had room for.
    fits: float = 0.0


class BatchTaskCounts(NamedTuple):
    """How many of a Batch job's tasks are in each state. Queued tasks are not counted."""

    assigned: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0


class WaveLog(NamedTuple):
    """Where the output of a Batch job's tasks goes."""

    # Google's uid of the Batch job, by which log entries and files are named.
    batch_uid: str
    created: float
    # A folder of the pool's storage. Empty for Cloud Logging.
    folder: str = ""


class TaskLog(NamedTuple):
    """Where one task's output goes: its wave's log, and the task's position in the wave."""

    wave: WaveLog
    position: int


class LogEntry(NamedTuple):
    """One line in Cloud Logging."""

    id: str
    batch_uid: str
    position: int
    text: str
    is_stderr: bool
    received_ns: int


class LogQuery(NamedTuple):
    """A search of Cloud Logging for the lines of some tasks."""

    # Every line is wanted of the tasks in `whole`. Of `peak_only`, only the launcher's line about peak memory is.
    whole: Sequence[TaskLog]
    peak_only: Sequence[TaskLog] = ()
    newest_first: bool = False
    received_from_ns: int = 0
    page_size: int = 1000


class LogPage(NamedTuple):
    """One page of the answer to a `LogQuery`."""

    entries: Sequence[LogEntry]
    # Empty on the last page. Any other page may have no entries.
    next_token: str = ""


class BatchJob(NamedTuple):
    """What the backend needs to know of one Batch job, as of one read."""

    state: BatchJobState
    # None while Google gives no counts.
    counts: BatchTaskCounts | None
    # The latest shortage that Google reported for this Batch job.
    shortage: Shortage | None
    why_failed: str
    # The namespace and uid of the ArrayJob.
    namespace: str
    job_uid: str
    # See `names.wave_digest`. Empty if the Batch job doesn't say which tasks it holds.
    digest: str
    # None if the tasks' output isn't kept, or is kept where we don't look.
    log: WaveLog | None = None
    # One of `names.pool_marks`.
    pool: str = ""
    # When the Batch job last left Google's queue, and when it ended. Its VMs live between the two times.
    scheduled_at: float | None = None
    ended_at: float | None = None


class LostTry(NamedTuple):
    """A try that was cut short because its VM failed or was preempted."""

    node: str | None = None
    started: float | None = None
    seconds: float | None = None


class TaskHistory(NamedTuple):
    """A summary of one Batch task's status events, across all the tries that Google made of the task."""

    # `started`, `seconds` and `exit_code` describe the last try.
    started: float | None = None
    seconds: float | None = None
    exit_code: int | None = None
    vm_faults: int = 0
    longest_interrupted: float = 0.0
    # How many of `vm_faults` were VM timeouts while the task ran.
    vm_timeouts: int = 0
    # The instance id of the last try's VM.
    node: str | None = None
    lost: tuple[LostTry, ...] = ()

    @property
    def first_lost(self) -> LostTry:
        return self.lost[0] if self.lost else LostTry()

    @property
    def ended(self) -> float | None:
        if self.started is None or self.seconds is None:
            return None
        return self.started + self.seconds


class TaskPage(NamedTuple):
    """One page of a list of tasks. A task is identified by its position in the Batch job, from 0."""

    positions: AbstractBitMap
    # By position, and only for the tasks that the caller didn't know.
    histories: Mapping[int, TaskHistory]
    # Empty on the last page.
    next_token: str = ""


class SentWave(NamedTuple):
    """A wave, read back from its Batch job."""

    number: int
    run: RunId
    attempt: int
    indexes: AbstractBitMap
    job: BatchJob


class QuotaReading(NamedTuple):
    """One quota's limit, and the whole project's usage of it, as Compute Engine reports them."""

    limit: float
    usage: float
