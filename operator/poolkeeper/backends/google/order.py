"""The input from which a wave's Batch job is built."""

from dataclasses import dataclass

from poolkeeper.api.google import GoogleSpec
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.units import Resources
from poolkeeper.backends.google import names
from poolkeeper.backends.google.provider_state import Wave
from poolkeeper.backends.history import RunId
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef
from poolkeeper.jobs.task import TaskSpec
from poolkeeper.planning.packing import Packing

# A task may take this much longer than its timeout in all, so that a pull that hangs still ends.
PULL_SECONDS = 3600
# Google retries a task that lost its VM this often, which saves a boot. It never retries a task's own failure.
_NATIVE_RETRIES = 3


def google_of(spec: PoolSpec) -> GoogleSpec:
    assert spec.google
    return spec.google


def tasks_per_vm(packing: Packing, request: Resources, wave: Wave) -> int:
    if wave.alone:
        return 1
    return min(packing.per_node(request), wave.parallelism)


@dataclass(frozen=True)
class WaveRequest:
    """A request to create one wave's Batch job, with the pool, job and task that the request is built from."""

    pool: Pool
    packing: Packing
    job: JobRef
    # The job's task, with the wave's own request, disk and timeout.
    task: TaskSpec
    wave: Wave
    in_order: bool = False
    installation: str = ""

    @property
    def id(self) -> str:
        return names.job_id(self.job.name, self.job.uid, self.wave.number)

    @property
    def digest(self) -> str:
        return names.wave_digest(RunId.of(self.job), self.wave.attempt, self.wave.indexes)

    @property
    def google(self) -> GoogleSpec:
        return google_of(self.pool.spec)

    @property
    def tasks_per_vm(self) -> int:
        return tasks_per_vm(self.packing, self.task.base_request, self.wave)

    @property
    def native_retries(self) -> int:
        # Google doesn't say whether it retries an ordered task before it starts the next.
        if self.in_order and len(self.wave.indexes) > 1:
            return 0
        return min(_NATIVE_RETRIES, self.google.max_interruptions)

    @property
    def labels(self) -> dict[str, str]:
        """The labels of the Batch job and of its VMs."""
        own = {names.label_key(key): names.label_value(value) for key, value in self.google.labels.items()}
        return own | names.owner_labels(self.job, self.pool.name)

    @property
    def installation_label(self) -> names.Label | None:
        """A label for the Batch job only, since a VM has room for fewer labels."""
        return names.installation_label(self.installation) if self.installation else None
