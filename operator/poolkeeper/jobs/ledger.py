"""Everything about a job that can't be derived. These types are stored, so they borrow none from the API."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field
from pyroaring import AbstractBitMap, BitMap

from poolkeeper.jobs.indexes import Indexes, Tally

# A backend's own record of a job, as JSON with a "version". It is empty at first, and again once the job has ended.
ProviderState = Mapping[str, Any]
# A ledger's uid is validated, since it becomes part of paths and filters, and whoever may write a status can set it.
UID_PATTERN = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"


class Durations(NamedTuple):
    """Sums up the run times of the tasks that succeeded, for their mean and standard deviation."""

    tasks: int = 0
    total: float = 0.0
    squares: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.tasks

    @property
    def deviation(self) -> float:
        return math.sqrt(max(0.0, self.squares / self.tasks - self.mean**2))

    def plus(self, seconds: float) -> "Durations":
        return Durations(self.tasks + 1, self.total + seconds, self.squares + seconds * seconds)


@dataclass(frozen=True, slots=True)
class FailedTry:
    """Describes one of a job's latest failed tries, for the job's status."""

    index: int
    attempt: int
    reason: str
    message: str
    item: str | None = None
    exit_code: int | None = None
    output: str | None = None
    # Whether the try's log tail has yet to be read, and the backend's pointer to that log.
    unread: bool = False
    trace: str = ""
    # The pool where the try ran. Empty in a ledger from an earlier release, whose jobs have one pool.
    pool: str = ""


@dataclass(frozen=True, slots=True)
class StoredCause:
    """A cause as it is stored, such as why a job fails."""

    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class RefusedRerun:
    """Records a value of `spec.rerun` that could not be carried out, and why."""

    rerun: int
    why: StoredCause


@dataclass(frozen=True, slots=True)
class PinnedFiles:
    """Identifies the copy of its `files` that a job keeps, so that later edits to the ConfigMap don't reach it."""

    config_map: str
    digest: str
    # The rerun that made the copy, which is part of its name.
    rerun: int


@dataclass(frozen=True, slots=True)
class Redo:
    """Marks a moment at which a job's results began to change. Downstream jobs compare redos with those they saw."""

    # In milliseconds.
    at: int
    # The tasks that gave up their results or were added then, and not again since. Empty if failed ones were rerun.
    tasks: Indexes
    # False after `--no-downstream`.
    redoes_downstream: bool = True


class RowVersions(NamedTuple):
    """Identifies the items of two jobs that are paired by EachTask. Each is a sheet's digest, or "listed"."""

    own: str
    upstream: str


@dataclass(frozen=True, slots=True)
class Pairing:
    """How a job's items compare with those of a job that it follows task by task."""

    of: RowVersions
    # Names the first index that would pair different items, if the two have their items in different orders.
    disorder: str = ""
    # If both jobs read the same sheet: the tasks whose rows differ.
    other_rows: Indexes | None = None


@dataclass(frozen=True, slots=True)
class Gate:
    """Records what a job knows of one upstream job. It is in the waiting job's ledger, to outlast the upstream job."""

    # The upstream job has released every task.
    is_open: bool = False
    # For EachTask: the released tasks, the upstream job's number of tasks, and whether this job ever had that number.
    passed: Indexes | None = None
    total: int = 0
    has_matched: bool = False
    # The tasks that are skipped unless the upstream job is rerun.
    failed: Indexes | None = None
    # Tells the upstream job from another of its name. Empty until a release that stores this has seen that job.
    identity: str = ""
    redos: tuple[Redo, ...] = ()
    # For EachTask between jobs that have items. No task is released until `pairing` has compared these versions.
    rows: RowVersions | None = None
    pairing: Pairing | None = None
    # The tasks that were not redone when the upstream results changed, and whether that was because another job of the
    # same name took the upstream job's place.
    stale: Indexes | None = None
    was_replaced: bool = False
    upstream_is_stale: bool = False
    # The upstream job's `Ledger.storage`, if that job has `outputs`.
    storage: dict[str, tuple[str, ...]] | None = None
    # The upstream job's `outputs` that this job is taken to read, and the upstream job's `outputs` now.
    outputs_read: str | None = None
    outputs: str | None = None

    @property
    def awaits_pairing(self) -> bool:
        return self.rows is not None and (self.pairing is None or self.pairing.of != self.rows)

    @property
    def present_pairing(self) -> Pairing | None:
        return None if self.awaits_pairing else self.pairing


class Recipe(NamedTuple):
    """What a run's results are made with, besides its rows and files."""

    # The digest of the image, command, variables and volumes.
    digest: str
    outputs: str | None


@dataclass(slots=True)
class PoolUsage:
    """Sums up what a job has done in one pool."""

    succeeded: int = 0
    failed: int = 0
    preemptions: int = 0
    # Task-seconds on spot nodes that were of use and that were lost, and the number of tries that were lost.
    spot_kept: float = 0.0
    spot_lost: float = 0.0
    spot_losses: int = 0
    # The tasks that `failed` counts. A ledger from an earlier release has only the count.
    failed_tasks: Indexes | None = None
    # The tries that were running when the ledger was saved have been charged up to this time.
    charged_until: float = 0.0
    # The cores that the job's tries booked, times their seconds. A ledger from an earlier release counts from the
    # upgrade on.
    core_seconds: float = 0.0
    # How much more the job's cost here would have been on dedicated nodes.
    saving: float = 0.0
    # The node-seconds that the job's cost leaves out, since this cloud pool had no prices then.
    unpriced_seconds: float = 0.0


@dataclass(slots=True)
class Usage:
    """Holds sums over all of a job's tries, which stay exact when old records are dropped."""

    # How many tries succeeded after each number of seconds, to two digits.
    seconds: dict[float, int] = field(default_factory=dict)
    longest: float = 0.0
    peak_memory: int = 0
    # How many tries that succeeded had their memory measured.
    measured: int = 0
    # The most memory that a try of this run had booked when it was killed.
    killed_with: int | None = None
    # The job's cost by the pool's name, for the pools that have prices.
    spend: dict[str, float] = field(default_factory=dict)
    # For each cloud object that is still billed, by serial number: the node-seconds that `spend` already includes.
    # None if an earlier release has charged for the object's time so far.
    open_bills: dict[int, float | None] = field(default_factory=dict)
    # By the pool's name.
    parts: dict[str, PoolUsage] = field(default_factory=dict)
    # For unfinished tasks that were cut short: the seconds that their checkpoints hold, or else their longest run.
    earlier: dict[int, float] = field(default_factory=dict)
    # The run times of the tasks in the job's sample, by index.
    sampled: dict[int, float] = field(default_factory=dict)

    def in_pool(self, name: str) -> PoolUsage:
        if name not in self.parts:
            self.parts[name] = PoolUsage()
        return self.parts[name]


@dataclass(slots=True)
class PoolShare:
    """Stores a job's state in one pool. From the first assignment on, the backend may hold something of the job."""

    # Empty in a share that was read from format 1, until the job is attached to its pool.
    backend: str
    # The tasks that were handed to the backend, and not yet reported ended.
    submitted: Indexes = field(default_factory=BitMap)
    # The provider state. The field's name is part of the stored format.
    note: dict[str, Any] = field(default_factory=dict)
    # The pool's name, in a job that has several.
    pool: str = ""


@dataclass(slots=True)
class AbandonedWork:
    """Records the tasks that a pool held when it went away without ending them. They may still run in its cloud."""

    pool: str
    run: int
    tasks: Indexes


@dataclass(slots=True)
class Ledger:
    """Stores a job's progress, so that the operator can carry on after a restart without running a task twice."""

    format: Literal[2]
    # The uid that names the job's cloud objects, and when the job was created. A restored copy keeps both.
    uid: Annotated[str, Field(pattern=f"^{UID_PATTERN}$")]
    created: float
    # Orders jobs that were created in the same second.
    arrival: int
    revision: int = 0
    # The labels that the job had when it was first seen. Quotas select by these too, so no edit escapes one.
    first_labels: dict[str, str] | None = None
    # 0 until a sample sheet has been read.
    total: int = 0
    sheet_digest: Annotated[str, Field(pattern=r"^\w*$")] = ""
    # The rerun that pinned the sheet, which is part of the copy's name.
    sheet_rerun: int = 0
    # The sheet was taken from a job in `after`, so its copy is named by its digest.
    sheet_is_upstreams: bool = False
    # False after a reload with `--no-downstream`.
    sheet_goes_downstream: bool = True
    # Whether the sheet's comments and titles are skipped. An earlier release skipped none; its jobs keep their rows.
    sheet_skips_rows: bool = False
    # The version of the other rules by which the sheet is read. See `SheetOptions`.
    sheet_rules: Literal[1, 2] = 1
    files: PinnedFiles | None = None
    # The warnings about the sheet, and the warnings from the job's pools.
    sheet_notices: tuple[StoredCause, ...] = ()
    pool_notices: tuple[StoredCause, ...] = ()
    # One for each entry of `after`, once any has been looked at.
    gates: tuple[Gate, ...] = ()
    # The value of `spec.rerun` that was last carried out.
    rerun: int = 0
    # No run of the job has had a higher number than this or `rerun`.
    highest_run: int = 0
    # The number of the present run, where that is not `rerun`, and when it began, in milliseconds. 0 in the first run.
    renumbered_run: int = 0
    run_began: int = 0
    # Tasks that succeeded, and then ran again in a run that was lost with a restore from an older backup.
    overwritten: Indexes | None = None
    # By the uid of the pool that went away. An entry stays until a new pool of that name has ended the work.
    abandoned: dict[str, AbandonedWork] | None = None
    # Tasks that were redone while an abandoned try of an earlier run could still replace their results.
    redone_beside_abandoned: Indexes | None = None
    refused_rerun: RefusedRerun | None = None
    # In a rerun of chosen tasks, the others that have not succeeded.
    left_out: Indexes | None = None
    succeeded: Indexes = field(default_factory=BitMap)
    failed: Indexes = field(default_factory=BitMap)
    # The part of `failed` that `cancelIndexes` has ended.
    cancelled: Indexes | None = None
    # Tasks whose inputs changed during this run. Their results don't count, and they run again in the next run.
    outdated: Indexes | None = None
    # The tasks that had succeeded when this run began.
    kept: Indexes | None = None
    redos: tuple[Redo, ...] = ()
    # By time in milliseconds: the tasks whose checkpoints were last dropped then.
    fresh_checkpoints: dict[int, Indexes] | None = None
    # None until the job first ends.
    recipe: Recipe | None = None
    # The digest of the values that the job's variables last took from ConfigMaps.
    variables_digest: str = ""
    # Tasks that ran with an earlier recipe, earlier files or earlier values from ConfigMaps.
    of_earlier_recipe: Indexes | None = None
    # Tasks that succeeded without a file to publish.
    published_nothing: Indexes | None = None
    # Tasks that may have files on the storage, though they don't count as succeeded.
    may_have_results: Indexes | None = None
    # A task index, not a time: the highest whose row has left the sheet while its files may still be on the storage.
    # Task 0 deletes those files. 0 means that none are left to delete.
    last_removed: int = 0
    # The highest that `last_removed` has ever been.
    highest_removed: int = 0
    # The value of `last_removed` when this run began, so how far task 0 deletes in it. 0 if rows were removed since.
    clears_up_to: int = 0
    # Tasks that may have swapped items. Until all have been redone, one's old files can lie among another's new ones.
    intermixed: Indexes | None = None
    # Tasks that failed since another task wrote other bytes to one of their paths, and the launcher's first message.
    conflicts: Indexes | None = None
    first_conflict: str = ""
    # By the pool's name: the names of the storage that it had when the job began there.
    storage: dict[str, tuple[str, ...]] | None = None
    # By the pool's uid.
    shares: dict[str, PoolShare] = field(default_factory=dict)
    # A backend that makes several cloud objects for a job numbers them from here, so no two pools share a number.
    next_serial: int = 0
    # The failed tries of each unfinished task.
    failures: Tally = field(default_factory=Tally)
    # In a job with `retryMemoryFactor`: the part of `failures` that lack of memory can't explain.
    other_failures: Tally = field(default_factory=Tally)
    # The part of `failures` that found the storage not mounted, and so uses up no retry.
    storage_faults: Tally = field(default_factory=Tally)
    interruptions: Tally = field(default_factory=Tally)
    preemptions: int = 0
    recent_failures: list[FailedTry] = field(default_factory=list)
    durations: Durations = field(default=Durations())
    # The job's `expectedTaskDuration` when a run time was last added to `durations`.
    expected_seconds: float | None = None
    usage: Usage | None = None
    # Why the job was stopped, or has failed.
    verdict: StoredCause | None = None
    started_at: float | None = None
    finished_at: float | None = None
    # When the job was last reopened after it had ended. Its deadline counts from then.
    reopened_at: float | None = None

    @property
    def run(self) -> int:
        """The number of the present run, which names its cloud objects, logs and records."""
        return self.renumbered_run or self.rerun

    @property
    def held(self) -> BitMap:
        """The tasks that any pool holds."""
        return BitMap().union(*(share.submitted for share in self.shares.values()))

    def forget_failures(self, tasks: AbstractBitMap) -> None:
        """Resets the failure counts of these tasks, so that they have all their retries again."""
        for tally in (self.failures, self.other_failures, self.storage_faults):
            tally.discard(tasks)

    def set_gate(self, position: int, gate: Gate) -> None:
        self.gates = (*self.gates[:position], gate, *self.gates[position + 1 :])
