"""What a backend can report about a job. What each task event means for the job is decided in `job.py`.

Only `Interrupted` adds up. Any other event may be reported again, and changes nothing the second time.
"""

from enum import StrEnum
from typing import Literal, NamedTuple

from pyroaring import AbstractBitMap

from poolkeeper.api.conditions import Cause
from poolkeeper.api.units import Resources
from poolkeeper.jobs.ledger import ProviderState


class Outcome(StrEnum):
    """Says how a try ended."""

    SUCCEEDED = "Succeeded"
    ERROR = "Error"
    TIMEOUT = "Timeout"
    OOM_KILLED = "OOMKilled"
    START_FAILED = "StartFailed"
    TOO_MANY_INTERRUPTIONS = "TooManyInterruptions"
    # A backend reports none of the outcomes below. They follow from exit codes and other task events.
    STAGING_FAILED = "StagingFailed"
    STORAGE_MISSING = "StorageMissing"
    OUTPUT_CONFLICT = "OutputConflict"
    INTERRUPTED = "Interrupted"
    STOPPED = "Stopped"


class EarlierMachine(NamedTuple):
    """The machine that a pool rented before an edit, for the nodes of that kind that still run."""

    node: Resources
    # The hourly prices of a spot node and of a dedicated one. None if the pool had no prices.
    prices: tuple[float, float] | None


class Place(NamedTuple):
    """Says where a try ran. What a backend doesn't know is None, never a guess."""

    node: str | None = None
    capacity: Literal["Spot", "Dedicated"] | None = None
    # What the try booked. None if that is what the job asks for now.
    request: Resources | None = None
    started: float | None = None
    # None if the node is of the pool's present machine.
    machine: EarlierMachine | None = None


class EndedTry(NamedTuple):
    """Names a try whose log tail is to be read. Of a try that succeeded, only the launcher's line is wanted."""

    task: int
    attempt: int
    failed: bool
    # The `trace` of the try's `Ended` event.
    trace: str = ""
    pool: str = ""


class Started(NamedTuple):
    """A try of the task began to run."""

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
    # The node stopped answering each time that the task ran there.
    brought_down_node: bool = False


class Interrupted(NamedTuple):
    """Tries were lost through no fault of the task."""

    task: int
    times: int = 1
    # How long the longest of the lost tries had run.
    ran_for: float = 0.0
    # False if the backend runs the task again by itself.
    handed_back: bool = False
    cause: str = ""
    place: Place = Place()
    # Whether `ran_for` is the service's own figure, and not a bound from when we looked.
    is_timed: bool = False
    # This report comes long after the interruption, whose time a `CutShort` event has already given.
    is_late: bool = False
    # A scheduler gave the try's place to other work. That says nothing of the task or of spot, and has no limit.
    made_room: bool = False
    # When the last of the tries was lost, if the service says when but not where.
    lost_at: float | None = None


class CutShort(NamedTuple):
    """These tasks stopped running just now, and it will be long before the backend can say why."""

    tasks: AbstractBitMap
    at: float
    on_spot: bool


class Billed(NamedTuple):
    """Reports the node time so far of one of the job's cloud objects, where whole nodes belong to one job."""

    # The object's serial number. See `Assignment.serials`.
    serial: int
    node_seconds: float
    on_spot: bool
    # The object has ended.
    is_final: bool
    # None if the nodes are of the pool's present machine.
    machine: EarlierMachine | None = None


class Requeued(NamedTuple):
    """These tasks are not running just now, but the backend still holds them."""

    tasks: AbstractBitMap


class Returned(NamedTuple):
    """The backend no longer holds these tasks, and has no result for them. They run again without using a retry."""

    tasks: AbstractBitMap
    # When their tries stopped, if that was not just now.
    at: float | None = None


class ProviderStateChanged(NamedTuple):
    """The backend has a new provider state, which replaces the one in the pool's share of the job."""

    provider_state: ProviderState


class Waiting(NamedTuple):
    """Gives the backend's own reason for starting no more of the job's tasks, or None if it no longer has one."""

    cause: Cause | None


class Refused(NamedTuple):
    """The job can never run here, and fails unless it has another pool."""

    cause: Cause


TaskEvent = (
    Started | Ended | Interrupted | CutShort | Billed | Requeued | Returned | ProviderStateChanged | Waiting | Refused
)
