"""What a backend can report about a job. What each fact means for the job is decided in `job.py`.

Only `Interrupted` adds up. Any other fact may be reported again, and changes nothing the second time.
"""

from enum import StrEnum
from typing import Literal, NamedTuple

from pyroaring import AbstractBitMap

from poolkeeper.api.conditions import Cause
from poolkeeper.api.units import Resources
from poolkeeper.jobs.ledger import ProviderState


class Outcome(StrEnum):
    SUCCEEDED = "Succeeded"
    ERROR = "Error"
    TIMEOUT = "Timeout"
    OOM_KILLED = "OOMKilled"
    START_FAILED = "StartFailed"
    TOO_MANY_INTERRUPTIONS = "TooManyInterruptions"
    # A backend reports none of these. They follow from other facts.
    STAGING_FAILED = "StagingFailed"
    STORAGE_MISSING = "StorageMissing"
    OUTPUT_CONFLICT = "OutputConflict"
    INTERRUPTED = "Interrupted"
    STOPPED = "Stopped"


class Place(NamedTuple):
    """Where a try ran. What a backend doesn't know is None, never a guess."""

    node: str | None = None
    capacity: Literal["Spot", "Dedicated"] | None = None
    # What it booked. None if that is what the job asks for now.
    request: Resources | None = None
    started: float | None = None


class EndedTry(NamedTuple):
    """A try whose last output is wanted. Of one that succeeded, only the launcher's line is."""

    task: int
    attempt: int
    failed: bool
    # As its `Ended` gave it.
    trace: str = ""
    pool: str = ""


class Started(NamedTuple):
    task: int
    at: float
    place: Place = Place()


class Ended(NamedTuple):
    """A try ended with a result of its own."""

    task: int
    attempt: int
    outcome: Outcome
    seconds: float | None = None
    exit_code: int | None = None
    message: str = ""
    place: Place = Place()
    peak_memory: int | None = None
    # The backend's own pointer to the try's output, if the index and attempt won't do.
    trace: str = ""
    # Its node stopped answering each time that the task ran there.
    brought_down_node: bool = False


class Interrupted(NamedTuple):
    """Tries were lost through no fault of the task."""

    task: int
    times: int = 1
    # How long the longest of them had run.
    ran_for: float = 0.0
    # False if the backend runs the task again by itself.
    handed_back: bool = False
    cause: str = ""
    place: Place = Place()
    # Whether `ran_for` is the service's own figure, and not a bound from when we looked.
    is_timed: bool = False
    # It comes long after the event, whose time a `CutShort` has given.
    is_late: bool = False
    # A scheduler gave its place to other work. That says nothing of the task or of spot, and has no limit.
    made_room: bool = False
    # When the last of them was lost, if the service says that and not where it ran.
    lost_at: float | None = None


class CutShort(NamedTuple):
    """These stopped running just now, and it will be long before the backend can say why."""

    tasks: AbstractBitMap
    at: float
    on_spot: bool


class Billed(NamedTuple):
    """How long the nodes of one of the job's cloud objects have lived so far, where whole nodes belong to one job."""

    # As in `Assignment.serials`.
    serial: int
    node_seconds: float
    on_spot: bool
    # The object has ended.
    is_final: bool


class Requeued(NamedTuple):
    """These don't run just now, but the backend still holds them."""

    tasks: AbstractBitMap


class Returned(NamedTuple):
    """The backend no longer holds these, and has no result for them. They go again for free."""

    tasks: AbstractBitMap


class ProviderStateChanged(NamedTuple):
    """Replaces the note in the pool's share of the job."""

    provider_state: ProviderState


class Waiting(NamedTuple):
    """The backend's own reason for starting no more of the job's tasks, or None if it no longer has one."""

    cause: Cause | None


class Refused(NamedTuple):
    """The job can never run here, and fails unless it has another pool."""

    cause: Cause


TaskEvent = (
    Started | Ended | Interrupted | CutShort | Billed | Requeued | Returned | ProviderStateChanged | Waiting | Refused
)
