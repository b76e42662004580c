"""The status of an ElasticPool."""

from typing import Annotated

from pydantic import Field

from poolkeeper.api.conditions import Conditions, Notice, Timestamp
from poolkeeper.api.model import Model
from poolkeeper.api.pool import BackendName
from poolkeeper.api.units import UNLIMITED, Resources


class NodeCounts(Model):
    """Counts a pool's spot nodes, or its dedicated nodes, by state."""

    usable: int = 0
    """Nodes that can run a task now."""
    booting: int = 0
    """Nodes that are starting."""
    draining: int = 0
    """Nodes that are finishing their tasks before they leave."""
    idle: int = 0
    """Google: nodes that have run out of tasks, but are paid for until their wave ends."""
    preempted: int = 0
    """Nodes that were preempted, but are still listed."""
    unusable: int = 0
    """Nodes that are broken."""

    @property
    def working(self) -> int:
        """The nodes that run tasks, or are about to."""
        return self.usable + self.booting + self.draining

    @property
    def billed(self) -> int:
        return self.working + self.idle + self.unusable


class PoolNodes(Model):
    """Counts a pool's nodes by capacity and state."""

    spot: NodeCounts = Field(default_factory=NodeCounts)
    """Spot nodes, by state."""
    dedicated: NodeCounts = Field(default_factory=NodeCounts)
    """Dedicated nodes, by state. The slices of a local pool's machine count here."""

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
    """The resources that tasks may use on one node."""

    cpu: float
    """The number of cores."""
    memory: int | None = None
    """Memory in bytes. Absent if memory is not booked."""
    gpu: int = 0
    """The number of GPUs."""

    @classmethod
    def of(cls, size: Resources) -> "NodeSize":
        return cls(cpu=size.cores, memory=None if size.memory == UNLIMITED else size.memory, gpu=size.gpu)

    @property
    def resources(self) -> Resources:
        return Resources(round(self.cpu * 1000), UNLIMITED if self.memory is None else self.memory, self.gpu)


class LastEvaluation(Model):
    """The outcome of the latest run of a pool's autoscale formula."""

    time: Timestamp | None = None
    """When the formula ran."""
    results: str | None = None
    """The values that the formula gave."""
    error: str | None = None
    """Why the formula failed."""


class OriginalScaling(Model):
    """The scaling settings that a Batch pool had before it was adopted."""

    formula: str | None = None
    """The Batch pool's own formula, if it had one."""
    interval: str | None = None
    """The evaluation interval of the Batch pool's own formula."""
    dedicated_nodes: int = 0
    """The Batch pool's own target of dedicated nodes."""
    spot_nodes: int = 0
    """The Batch pool's own target of spot nodes."""


class AzureStatus(Model):
    """The state of the Batch pool behind an ElasticPool."""

    pool_id: str | None = None
    """The id of the Batch pool."""
    formula: str | None = None
    """The formula in force; in `Observe` mode, the one that would be sent."""
    evaluation: LastEvaluation | None = None
    """Azure's last evaluation of the formula; in `Observe` mode, its preview of the formula that would be sent."""
    original: OriginalScaling | None = None
    """How an adopted pool scaled before. These settings are restored when the pool is released."""
    removing_nodes: bool | None = None
    """Set while the operator has turned autoscale off, to remove dead nodes or to restart autoscale."""
    closed_nodes: list[str] | None = None
    """Nodes on which the operator has disabled scheduling, because they keep failing tasks."""
    sick_nodes: list[str] | None = None
    """Nodes that fail tasks which succeed on others. They are removed in `Active` mode."""
    vm_size: str | None = None
    """The size of the pool's VMs. A new size in the spec takes effect only once the pool is empty."""
    node: NodeSize | None = None
    """The resources that tasks may use on a VM of that `vmSize`."""


class RecentJob(Model):
    """What one job was being charged at `meteredAt`."""

    cost: float
    """The job's cost in this pool, as far as `spend` includes it."""
    nodes: float = 0
    """The number of nodes that the job is being charged for."""


class Cost(Model):
    """A pool's spend, and what the operator needs to go on counting it after a restart."""

    spend: float = 0
    """The cost of all node time for which the pool had prices. It is the sum of `own` and the costs of the
    pool's jobs, deleted jobs included."""
    saving: float = 0
    """How much more the same node time would have cost as dedicated nodes."""
    own: float | None = None
    """The part of `spend` that no job caused: idle `minNodes`, and other clients' work."""
    own_saving: float | None = None
    """The part of `saving` that goes with `own`."""
    metered_at: Timestamp | None = None
    """The time up to which `spend` is counted. After a restart, the operator goes on from there."""
    spot_nodes: int | None = None
    """The spot nodes that were being billed at `meteredAt`."""
    dedicated_nodes: int | None = None
    """The dedicated nodes that were being billed at `meteredAt`."""
    min_nodes: int | None = None
    """The pool's `minNodes` at `meteredAt`."""
    recent_jobs: dict[str, RecentJob] | None = None
    """The jobs that were being charged at `meteredAt`, by uid."""


class ListPrices(Model):
    """The hourly prices of one node, as the cloud's price list gave them."""

    machine: str
    """The machine that the prices are for."""
    spot: Annotated[float, Field(ge=0)] | None = None
    """The price of a spot node, in US dollars. Absent if the list has none."""
    dedicated: Annotated[float, Field(ge=0)]
    """The price of a dedicated node, in US dollars."""
    time: Timestamp
    """When the prices were looked up."""


class LocalStorage(Model):
    """Says where the folder that is a local pool's storage can be found."""

    host: str
    """The machine or pod that has the folder."""
    path: str
    """The folder's path."""
    marker: str | None = None
    """A file in the folder, by which the pool knows that the folder is mounted."""


class PodCounts(Model):
    """Counts a kubernetes pool's pods by state."""

    unscheduled: int = 0
    """Pods that have no node yet."""
    starting: int = 0
    """Pods that have a node, but whose task hasn't begun."""
    running: int = 0
    """Pods whose task is running."""
    ending: int = 0
    """Pods that are being deleted, or are waiting for their result to be recorded."""


class PoolStatus(Model):
    """The size, load and health of an ElasticPool, as the operator last saw them."""

    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    backend: BackendName | None = None
    """Which backend the pool uses."""
    original_uid: str | None = None
    """The uid that names the pool's cloud objects. With it, a pool that is restored from a backup takes them back."""
    supply: float = 0
    """Cores that can run a task now."""
    demand: float = 0
    """Cores that the scaling policy wants."""
    applied_demand: float = 0
    """Cores that the operator has asked the backend for, in whole nodes. 0 while a cloud pool is in `Observe` mode."""
    queued_cores: float = 0
    """Cores of the tasks that would start if there were room."""
    allocation: float = 0
    """The share of supply that is handed out to tasks: the highest ratio over CPU, memory and GPU."""
    utilisation: float = 0
    """How well supply is filled: the lowest ratio over the resources that running tasks request."""
    target_nodes: int = 0
    """Demand in nodes, after `scaleDownAfter`."""
    target_dedicated_nodes: int = 0
    """How many of `targetNodes` should be dedicated."""
    surplus_since: Timestamp | None = None
    """Since when the pool has had more nodes than it needs. They are removed `scaleDownAfter` later."""
    node: NodeSize | None = None
    """The resources that tasks may use on one node, with the defaults filled in."""
    nodes: PoolNodes | None = None
    """Nodes by capacity and state."""
    boot_seconds: float | None = None
    """How long the pool's nodes have lately taken to start. Plans for deadlines use this figure."""
    prices: ListPrices | None = None
    """The prices that the operator has looked up for a cloud pool without `spec.prices`."""
    cost: Cost | None = None
    """The pool's spend and saving. Present when the pool has prices."""
    azure: AzureStatus | None = None
    """The Batch pool and its formula."""
    pods: PodCounts | None = None
    """A kubernetes pool's pods, by state."""
    copy_image: str | None = None
    """The image with which `poolkeeper cp` reaches a kubernetes pool's PersistentVolumeClaim."""
    local_storage: LocalStorage | None = None
    """Where a local pool's storage is."""
    notices: list[Notice] | None = None
    """Warnings about things that stop nothing, but may not be what you meant."""
    conditions: Conditions = []
    """`Ready`, and conditions that say what is wrong."""
