"""Everything about a job that can't be derived. These types are stored, so they borrow none from the API."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field
from pyroaring import AbstractBitMap, BitMap

from poolkeeper.jobs.indexes import Indexes, Tally

# A backend's own record of a job, as JSON with a "version". Empty at first, and again once the job has ended.
ProviderState = Mapping[str, Any]
# It becomes part of paths and filters, and whoever may write a status can set it.
UID_PATTERN = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"


class Durations(NamedTuple):
    """Run times of the tasks that succeeded."""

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
    index: int
    attempt: int
    reason: str
    message: str
    item: str | None = None
    exit_code: int | None = None
    output: str | None = None
    # Its output is still to be read, with the backend's pointer to it.
    unread: bool = False
    trace: str = ""
    # Where it ran. Empty from an earlier release, whose jobs have one pool.
    pool: str = ""


@dataclass(frozen=True, slots=True)
class StoredCause:
    """A cause as it is stored, such as why a job fails."""

    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class RefusedRerun:
    rerun: int
    why: StoredCause


@dataclass(frozen=True, slots=True)
class PinnedFiles:
    config_map: str
    digest: str
    # The rerun that made the copy, which is part of its name.
    rerun: int


@dataclass(frozen=True, slots=True)
class Redo:
    """A moment at which a job's results began to change. Later jobs compare these with the ones that they have seen."""

    # In milliseconds.
    at: int
    # The tasks that gave up their results or were added then, and not again since. Empty if failed ones were rerun.
    tasks: Indexes
    # False after `--no-downstream`.
    redoes_downstream: bool = True


class RowVersions(NamedTuple):
    """Of a job and one that it follows task by task: the digest of a sheet, or a word for items that never change."""

    own: str
    upstream: str


@dataclass(frozen=True, slots=True)
class Pairing:
    """How a job's items compare with those of a job that it follows task by task."""

    of: RowVersions
    # Names the first index that would pair different items, if the two have their items in different orders.
    disorder: str = ""
    # Where both read one sheet: the tasks whose rows differ.
    other_rows: Indexes | None = None


@dataclass(frozen=True, slots=True)
class Gate:
    """What is known of one job in `after`. It is kept here, so that it outlasts that job."""

    # It lets every task go.
    is_open: bool = False
    # For EachTask: the tasks that it lets go, how many it has, and whether this job ever had as many.
    passed: Indexes | None = None
    total: int = 0
    has_matched: bool = False
    # The tasks that it will hold back unless it is rerun.
    failed: Indexes | None = None
    # Tells it from another job of its name. Empty until it has been seen by a release that notes this.
    identity: str = ""
    redos: tuple[Redo, ...] = ()
    # For EachTask between jobs that have items. No task goes until `pairing` is of these versions.
    rows: RowVersions | None = None
    pairing: Pairing | None = None
    # The tasks that were not redone when its results changed, and whether that was because a namesake took its place.
    stale: Indexes | None = None
    was_replaced: bool = False
    upstream_is_stale: bool = False
    # Its `Ledger.storage`, if it has `outputs`.
    storage: dict[str, tuple[str, ...]] | None = None

    @property
    def awaits_pairing(self) -> bool:
        return self.rows is not None and (self.pairing is None or self.pairing.of != self.rows)

    @property
    def present_pairing(self) -> Pairing | None:
        return None if self.awaits_pairing else self.pairing


class Recipe(NamedTuple):
    """What a run's results are made with, besides its rows and files."""

    # Of the image, command, variables and volumes.
    digest: str
    outputs: str | None


@dataclass(slots=True)
class PoolUsage:
    """What a job has done in one pool."""

    succeeded: int = 0
    failed: int = 0
    preemptions: int = 0
    # Task-seconds on spot nodes that were of use and that were lost, and how many tries lost them.
    spot_kept: float = 0.0
    spot_lost: float = 0.0
    spot_losses: int = 0
    # The tasks that `failed` counts. An earlier release only counted them.
    failed_tasks: Indexes | None = None
    # What ran when the ledger was saved has been charged up to this time.
    charged_until: float = 0.0


@dataclass(slots=True)
class Usage:
    """Sums over all of a job's tries, which stay exact when old records are dropped."""

    # How many tries succeeded after each number of seconds, to two digits.
    seconds: dict[float, int] = field(default_factory=dict)
    longest: float = 0.0
    peak_memory: int = 0
    # How many tries that succeeded had their memory measured.
    measured: int = 0
    # The most memory that a try of this run had booked when it was killed.
    killed_with: int | None = None
    # By the pool's name, for those that have prices.
    spend: dict[str, float] = field(default_factory=dict)
    # The node-seconds that are in `spend` of each cloud object that is still billed, by its serial number.
    # None if an earlier release has charged for its time so far.
    open_bills: dict[int, float | None] = field(default_factory=dict)
    # By the pool's name.
    parts: dict[str, PoolUsage] = field(default_factory=dict)
    # For unfinished tasks that were cut short: the seconds that their checkpoints hold, or else their longest run.
    earlier: dict[int, float] = field(default_factory=dict)
    # The run times of the tasks in the job's sample, by index.
    sampled: dict[int, float] = field(default_factory=dict)


@dataclass(slots=True)
class PoolShare:
    """One job in one pool. From the first claim on, the pool's backend may hold something of the job."""

    # Empty in a share that was read from format 1 and hasn't met its pool yet.
    backend: str
    # Handed to the backend, and not yet reported ended.
    submitted: Indexes = field(default_factory=BitMap)
    note: dict[str, Any] = field(default_factory=dict)
    # The pool's name, in a job that has several.
    pool: str = ""


@dataclass(slots=True)
class AbandonedWork:
    """What a pool held of a job when the pool went without ending it. Those tries may still run in its cloud."""

    pool: str
    run: int
    tasks: Indexes


@dataclass(slots=True)
class Ledger:
    format: Literal[2]
    # The uid that names the job's cloud objects, and when the job was created. A restored copy keeps both.
    uid: Annotated[str, Field(pattern=f"^{UID_PATTERN}$")]
    created: float
    # Orders jobs that were created in the same second.
    arrival: int
    revision: int = 0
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
    # The version of the other rules that it is read by. See `SheetOptions`.
    sheet_rules: Literal[1, 2] = 1
    files: PinnedFiles | None = None
    # What was noticed in the sheet, and by the pool.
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
    # By the uid of the pool that went, until a new pool of its name has ended that work.
    abandoned: dict[str, AbandonedWork] | None = None
    # Tasks that were redone while an abandoned try of an earlier run could still replace their results.
    redone_beside_abandoned: Indexes | None = None
    refused_rerun: RefusedRerun | None = None
    # In a rerun of chosen tasks, the others that have not succeeded.
    left_out: Indexes | None = None
    succeeded: Indexes = field(default_factory=BitMap)
    failed: Indexes = field(default_factory=BitMap)
    # Tasks whose inputs changed during this run. No result of theirs counts, and they go again in the next run.
    outdated: Indexes | None = None
    # The tasks that had succeeded when this run began.
    kept: Indexes | None = None
    redos: tuple[Redo, ...] = ()
    # The tasks that last gave up their checkpoints at each time, in milliseconds.
    fresh_checkpoints: dict[int, Indexes] | None = None
    # None until the job first ends.
    recipe: Recipe | None = None
    # Of the values that its variables last took from ConfigMaps.
    variables_digest: str = ""
    # Tasks that ran with an earlier recipe, earlier files or earlier such values.
    of_earlier_recipe: Indexes | None = None
    # Tasks that succeeded without a file to publish.
    published_nothing: Indexes | None = None
    # Tasks that may have files on the storage, though they don't count as succeeded.
    may_have_results: Indexes | None = None
    # The highest such index whose row has been removed, until task 0 has cleared up after them.
    last_removed: int = 0
    # The highest that `last_removed` has ever been.
    highest_removed: int = 0
    # How far task 0 clears up in this run.
    clears_up_to: int = 0
    # Tasks that may have swapped items. Until all have been redone, one's old files can lie among another's new ones.
    intermixed: Indexes | None = None
    # Tasks that failed since another has other bytes under one of their paths, and what the launcher said of one.
    conflicts: Indexes | None = None
    first_conflict: str = ""
    # By the pool's name: the names of the storage that it had when the job began there.
    storage: dict[str, tuple[str, ...]] | None = None
    # By the pool's uid.
    shares: dict[str, PoolShare] = field(default_factory=dict)
    # A backend that makes several cloud objects for a job numbers them from here, so no two pools share a number.
    next_serial: int = 0
    failures: Tally = field(default_factory=Tally)
    # In a job with `retryMemoryFactor`: those of `failures` that memory can't explain.
    other_failures: Tally = field(default_factory=Tally)
    # Those of `failures` that found no storage, and so spend no retry.
    storage_faults: Tally = field(default_factory=Tally)
    interruptions: Tally = field(default_factory=Tally)
    preemptions: int = 0
    recent_failures: list[FailedTry] = field(default_factory=list)
    durations: Durations = field(default=Durations())
    usage: Usage | None = None
    verdict: StoredCause | None = None
    started_at: float | None = None
    finished_at: float | None = None
    # When it last went on after it had ended. Its deadline counts from then.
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
        """Their tries are counted afresh."""
        for tally in (self.failures, self.other_failures, self.storage_faults):
            tally.discard(tasks)

    def set_gate(self, position: int, gate: Gate) -> None:
        self.gates = (*self.gates[:position], gate, *self.gates[position + 1 :])
