"""The status of an ElasticPool."""

from pydantic import Field

from poolkeeper.api.conditions import Conditions, Notice, Timestamp
from poolkeeper.api.model import Model
from poolkeeper.api.pool import BackendName
from poolkeeper.api.units import UNLIMITED, Resources


class NodeCounts(Model):
    usable: int = 0
    """Can run a task now."""
    booting: int = 0
    """On their way."""
    draining: int = 0
    """Finishing their tasks before they leave."""
    idle: int = 0
    """Google: out of tasks, but paid for until their wave ends."""
    preempted: int = 0
    """Taken away, but still listed."""
    unusable: int = 0
    """Broken."""

    @property
    def working(self) -> int:
        """Those that run tasks, or are about to."""
        return self.usable + self.booting + self.draining

    @property
    def billed(self) -> int:
        return self.working + self.idle + self.unusable


class PoolNodes(Model):
    spot: NodeCounts = Field(default_factory=NodeCounts)
    """Spot nodes."""
    dedicated: NodeCounts = Field(default_factory=NodeCounts)
    """Dedicated nodes, and a local pool's slices."""

    @property
    def usable(self) -> int:
        return self.spot.usable + self.dedicated.usable

    @property
    def booting(self) -> int:
        return self.spot.booting + self.dedicated.booting

    @property
    def unusable(self) -> int:
        return self.spot.unusable + self.dedicated.unusable


class NodeSize(Model):
    cpu: float
    """Cores."""
    memory: int | None = None
    """Bytes. Absent if memory is not booked."""
    gpu: int = 0
    """GPUs."""

    @classmethod
    def of(cls, size: Resources) -> "NodeSize":
        return cls(cpu=size.cores, memory=None if size.memory == UNLIMITED else size.memory, gpu=size.gpu)

    @property
    def resources(self) -> Resources:
        return Resources(round(self.cpu * 1000), UNLIMITED if self.memory is None else self.memory, self.gpu)


class LastEvaluation(Model):
    time: Timestamp | None = None
    """When the formula ran."""
    results: str | None = None
    """The values that it gave."""
    error: str | None = None
    """Why it failed."""


class OriginalScaling(Model):
    formula: str | None = None
    """The pool's own formula, if it had one."""
    interval: str | None = None
    """Its evaluation interval."""
    dedicated_nodes: int = 0
    """Its dedicated target."""
    spot_nodes: int = 0
    """Its spot target."""


class AzureStatus(Model):
    pool_id: str | None = None
    """The Batch pool."""
    formula: str | None = None
    """The formula in force; in `Observe` mode, the one that would be sent."""
    evaluation: LastEvaluation | None = None
    """Azure's last evaluation; in `Observe` mode, its preview of our formula."""
    original: OriginalScaling | None = None
    """How an adopted pool scaled before, to restore on release."""
    removing_nodes: bool | None = None
    """Set while the operator has autoscale off, to remove dead nodes or to restart it."""
    closed_nodes: list[str] | None = None
    """Nodes on which the operator has disabled scheduling, because they keep failing tasks."""
    sick_nodes: list[str] | None = None
    """Nodes that fail tasks which succeed on others. They are removed in `Active` mode."""
    vm_size: str | None = None
    """The size of the pool's VMs, which trails the spec's until the pool is empty."""
    node: NodeSize | None = None
    """What tasks may use of such a VM."""


class RecentJob(Model):
    cost: float
    """The job's cost in this pool, as far as `spend` includes it."""
    nodes: float = 0
    """The nodes that it is being charged for."""


class Cost(Model):
    spend: float = 0
    """Node time so far at `spec.prices`: the costs of its jobs, deleted ones too, and `own`."""
    saving: float = 0
    """How much more the same node time would have cost as dedicated nodes."""
    own: float | None = None
    """The part of `spend` that no job caused: idle `minNodes`, and other clients' work."""
    metered_at: Timestamp | None = None
    """The time up to which `spend` is counted. After a restart, the operator goes on from there."""
    spot_nodes: int | None = None
    """The spot nodes that were being billed at that time."""
    dedicated_nodes: int | None = None
    """The dedicated nodes that were being billed at that time."""
    min_nodes: int | None = None
    """The pool's `minNodes` at that time."""
    recent_jobs: dict[str, RecentJob] | None = None
    """The jobs that were being charged at that time, by uid."""


class LocalStorage(Model):
    host: str
    """The machine or pod that has the folder."""
    path: str
    """The folder."""
    marker: str | None = None
    """The file in it by which the pool knows that the folder is mounted."""


class PodCounts(Model):
    unscheduled: int = 0
    """They have no node yet."""
    starting: int = 0
    """On a node, but their task hasn't begun."""
    running: int = 0
    """Their task runs."""
    ending: int = 0
    """Being deleted, or waiting for their result to be recorded."""


class PoolStatus(Model):
    observed_generation: int | None = None
    """The generation of the spec that this describes."""
    backend: BackendName | None = None
    """Which backend the pool uses."""
    original_uid: str | None = None
    """The uid that names the pool's cloud objects. With it, a pool that is restored from a backup takes them back."""
    supply: float = 0
    """Cores that can run a task now."""
    demand: float = 0
    """Cores that the scaling policy wants."""
    applied_demand: float = 0
    """Cores that the operator has asked the backend for, in whole nodes. 0 while it only observes a cloud."""
    queued_cores: float = 0
    """Cores of the tasks that would start if there were room."""
    allocation: float = 0
    """Share of supply handed out: the highest ratio over CPU, memory and GPU."""
    utilisation: float = 0
    """How well it is filled: the lowest ratio over the resources that running tasks request."""
    target_nodes: int = 0
    """Demand in nodes, after `scaleDownAfter`."""
    target_dedicated_nodes: int = 0
    """How many of them should be dedicated."""
    surplus_since: Timestamp | None = None
    """Since when it has had more nodes than it needs. They go `scaleDownAfter` later."""
    node: NodeSize | None = None
    """What tasks may use of one node, with the defaults filled in."""
    nodes: PoolNodes | None = None
    """Nodes by capacity and state."""
    boot_seconds: float | None = None
    """How long its nodes have lately taken to start. Deadlines are planned with it."""
    cost: Cost | None = None
    """Present when `spec.prices` is."""
    azure: AzureStatus | None = None
    """The Batch pool and its formula."""
    pods: PodCounts | None = None
    """A kubernetes pool's pods."""
    copy_image: str | None = None
    """The image with which `poolkeeper cp` reaches a kubernetes pool's claim."""
    local_storage: LocalStorage | None = None
    """Where a local pool's storage is."""
    notices: list[Notice] | None = None
    """What stops nothing, but may not be what you meant."""
    conditions: Conditions = []
    """`Ready`, and what is wrong."""
