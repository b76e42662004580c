"""What Google says of its jobs, tasks and quotas, as plain values."""

from collections.abc import Mapping, Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from pyroaring import AbstractBitMap

from poolkeeper.backends.history import RunId

# Exit codes that Batch gives a try.
UNKNOWN_CAUSE, PREEMPTED, TIMED_OUT = 50000, 50001, 50005
# The VM stopped reporting: its host failed, or a task took all its memory.
VM_SILENT = 50002
NEVER_THE_TASKS_FAULT = (PREEMPTED, 50003, 50004, 50006)
VM_FAULTS = (VM_SILENT, *NEVER_THE_TASKS_FAULT)


class BatchJobState(Enum):
    # It has no VM yet.
    QUEUED = auto()
    # Scheduled, running, or in a state that is new to us.
    ACTIVE = auto()
    # It is being cancelled or deleted.
    STOPPING = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    CANCELLED = auto()


ENDED = (BatchJobState.SUCCEEDED, BatchJobState.FAILED, BatchJobState.CANCELLED)


class BatchTaskState(StrEnum):
    """Those that tasks are listed by."""

    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    ANY = ""


class Shortage(NamedTuple):
    time: float
    text: str
    # None if zones ran out of machines, not the project out of quota.
    metric: str | None = None
    limit: float | None = None
    # The share of the wave's VMs that the quota had room for.
    fits: float = 0.0


class BatchTaskCounts(NamedTuple):
    assigned: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0


class WaveLog(NamedTuple):
    """Where the output of a Batch job's tasks goes."""

    # Google's own, by which entries and files are named.
    batch_uid: str
    created: float
    # A folder of the pool's storage. Empty for Cloud Logging.
    folder: str = ""


class TaskLog(NamedTuple):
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
    # The tasks whose every line is wanted, and those of which only the launcher's line about memory is.
    whole: Sequence[TaskLog]
    peak_only: Sequence[TaskLog] = ()
    newest_first: bool = False
    received_from_ns: int = 0
    page_size: int = 1000


class LogPage(NamedTuple):
    entries: Sequence[LogEntry]
    # Empty on the last page. Any other page may have no entries.
    next_token: str = ""


class BatchJob(NamedTuple):
    state: BatchJobState
    # None while Google gives none.
    counts: BatchTaskCounts | None
    # The latest that it reported.
    shortage: Shortage | None
    why_failed: str
    # Of its ArrayJob.
    namespace: str
    job_uid: str
    # See `names.wave_digest`. Empty if it doesn't say which tasks it holds.
    digest: str
    # None if its output isn't kept, or not where we would look.
    log: WaveLog | None = None
    # One of `names.pool_marks`.
    pool: str = ""
    # When it last left Google's queue, and when it ended. Its VMs live between the two.
    scheduled_at: float | None = None
    ended_at: float | None = None


class LostTry(NamedTuple):
    node: str | None = None
    started: float | None = None
    seconds: float | None = None


class TaskHistory(NamedTuple):
    # Of the last try.
    started: float | None = None
    seconds: float | None = None
    exit_code: int | None = None
    vm_faults: int = 0
    longest_interrupted: float = 0.0
    # Those of the faults in which the VM stopped reporting while the task ran.
    silences: int = 0
    # The instance id of the last try's VM.
    node: str | None = None
    lost: tuple[LostTry, ...] = ()

    @property
    def first_lost(self) -> LostTry:
        return self.lost[0] if self.lost else LostTry()

    @property
    def ended(self) -> float | None:
        return None if self.started is None or self.seconds is None else self.started + self.seconds


class TaskPage(NamedTuple):
    """Tasks go by their position in the Batch job, from 0."""

    positions: AbstractBitMap
    # Only of those that the caller didn't know.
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
    limit: float
    usage: float
