"""What this backend stores about a job: the provider state in the job's `PoolShare`. Field names are stored."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

from pydantic import PositiveInt, TypeAdapter

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.units import Resources
from poolkeeper.backends.google import machines
from poolkeeper.jobs.indexes import Indexes, Tally
from poolkeeper.jobs.ledger import ProviderState
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.task import TaskSpec
from poolkeeper.jobs.task_events import EarlierMachine

VERSION = 1


class VmClass(StrEnum):
    """Whether a VM can be preempted. Google calls a dedicated VM "standard"."""

    SPOT = "spot"
    DEDICATED = "dedicated"


@dataclass(frozen=True)
class WaveSettings:
    """The request, disk and timeout that a wave was created with. The job's own may be edited while the wave runs."""

    request: Resources
    disk: int | None = None
    timeout: float | None = None

    @classmethod
    def of(cls, task: TaskSpec, memory_failures: int, node: Resources) -> "WaveSettings":
        return cls(task.request(memory_failures, node), task.disk, task.timeout)

    def applied_to(self, task: TaskSpec) -> TaskSpec:
        return replace(task, base_request=self.request, disk=self.disk, timeout=self.timeout)


@dataclass(frozen=True)
class WaveMachine:
    """The machine that a wave's VMs are of, with its size and its prices when the wave was created."""

    description: str
    node: Resources
    prices: tuple[float, float] | None = None

    @classmethod
    def of(cls, pool: Pool) -> "WaveMachine":
        prices = (pool.spec.prices.spot, pool.spec.prices.dedicated) if pool.spec.prices else None
        return cls(machines.description(pool.spec), pool.node, prices)


@dataclass(frozen=True, eq=False)
class Wave:
    """Tasks that go to Google as one Batch job, which can't be changed afterwards."""

    number: int
    indexes: Indexes
    # The tasks whose results have not been reported to the job yet.
    unreported: Indexes
    attempt: PositiveInt
    parallelism: PositiveInt
    nodes: PositiveInt
    dedicated: bool
    created: float
    # Google has shown the wave's Batch job. So if the Batch job is missing now, someone deleted it.
    seen: bool = False
    cancelled: bool = False
    # Each of the wave's tasks has a VM to itself.
    alone: bool = False
    # The value of `StoredWaves.failed_starts` when the wave opened.
    after_failed_starts: int = 0
    # These two are None if an earlier release stored the wave.
    terms: WaveSettings | None = None
    machine: WaveMachine | None = None

    def earlier_machine(self, pool: Pool) -> EarlierMachine | None:
        """None while the pool still rents the wave's machine, whose price then follows the pool's."""
        if self.machine is None or self.machine.description == machines.description(pool.spec):
            return None
        return EarlierMachine(self.machine.node, self.machine.prices)

    @property
    def vm_class(self) -> VmClass:
        return VmClass.DEDICATED if self.dedicated else VmClass.SPOT

    @property
    def slots_in_use(self) -> int:
        return min(self.parallelism, len(self.unreported))

    @property
    def has_reported(self) -> bool:
        return len(self.unreported) < len(self.indexes)

    @cached_property
    def stored(self) -> dict[str, Any]:
        fields: dict[str, Any] = _WAVE.dump_python(self, mode="json", exclude_defaults=True)
        return fields


@dataclass(frozen=True)
class StoredWaves:
    """A job's provider state, parsed: its open waves, and its counts of failures."""

    waves: list[Wave] = field(default_factory=list)
    # How many times in a row a wave failed before any of its tasks ran. Waves that were open together count once.
    failed_starts: int = 0
    # How many VM timeouts each task has had: times that its VM stopped reporting while the task ran.
    # Other code calls this `vm_timeouts`. The name here is the stored key, so it can't change.
    silences: Tally = field(default_factory=Tally)


_WAVE = TypeAdapter(Wave)
_TALLY = TypeAdapter(Tally)
_STORED_WAVES = TypeAdapter(StoredWaves)


def encode(provider_state: StoredWaves) -> ProviderState:
    fields: dict[str, Any] = {}
    if provider_state.waves:
        fields["waves"] = [wave.stored for wave in provider_state.waves]
    if provider_state.failed_starts:
        fields["failed_starts"] = provider_state.failed_starts
    if provider_state.silences.by_count:
        fields["silences"] = _TALLY.dump_python(provider_state.silences, mode="json")
    return {"version": VERSION, **fields} if fields else {}


def decode(stored: ProviderState) -> StoredWaves:
    if not stored:
        return StoredWaves()
    if stored.get("version") != VERSION:
        raise Problem(
            Reason.LEDGER_UNREADABLE,
            "a later release of poolkeeper recorded this job's Google Batch jobs; run that release again",
        )
    try:
        return _STORED_WAVES.validate_python(dict(stored))
    except (ValueError, TypeError, IndexError):
        raise Problem(
            Reason.LEDGER_UNREADABLE,
            "the operator's record of this job's Google Batch jobs is damaged; "
            "restore it from a backup, or delete the job and create it again",
        ) from None
