"""A pool as the deciding code and the backends see it."""

from dataclasses import dataclass
from enum import Enum, auto

from poolkeeper.api.pool import Node, PoolSpec
from poolkeeper.api.pool_status import PoolStatus
from poolkeeper.api.storage import DEFAULT_STORAGE_NAME
from poolkeeper.api.units import Resources


class Billing(Enum):
    """What a pool pays for."""

    # Whole nodes, which any of its jobs may use.
    SHARED_NODES = auto()
    # Whole nodes that each serve one job. The backend reports their time as `Billed`.
    OWN_NODES = auto()
    # The machines are there anyway, so only the share that a try books costs anything.
    TRIES = auto()


@dataclass(frozen=True)
class Traits:
    """What a backend declares of itself, so that the controller and the planner need not know which one it is."""

    billing: Billing
    # The backend learns of changes only by polling.
    polled: bool
    # Nodes take minutes to start, and are billed meanwhile.
    boots: bool
    # The cloud itself gives slots that come free to any queued task that fits, of whichever job.
    has_shared_queue: bool = False
    # The backend records starts and results itself, so only a finalizer has to be in place before it acts.
    keeps_journal: bool = False
    # A job's output stays when the pool is deleted, until the job is deleted too.
    keeps_output: bool = False
    # In Observe mode, the backend still runs tasks on the nodes that it has.
    runs_while_observing: bool = False
    # A task that is handed back after more interruptions than this fails.
    max_interruptions: int = 25
    # The backend measures each try's memory itself. Otherwise the launcher does, in the jobs that have one.
    measures_memory: bool = False
    # A pool has storage even if its spec names none.
    brings_storage: bool = False


@dataclass
class Pool:
    """Holds a pool's spec and status, with what its backend has said about it."""

    namespace: str
    name: str
    # The uid that names the pool's cloud objects. After a restore, that is not the resource's own.
    uid: str
    spec: PoolSpec
    # What tasks may use of one node. All zero until the backend has reported it.
    node: Resources
    # The status is also the pool's stored state: it is read back after a restart.
    status: PoolStatus
    traits: Traits
    deleting: bool = False
    # The size that nodes will have after a change that must wait.
    next_node: Resources | None = None
    # How a task knows that the storage is mounted: a path on it, or `launcher.ANY_FUSE_MOUNT`. The backend sets it.
    storage_proof: str = ""
    # The namespace's weight in a cloud quota that namespaces contend for.
    weight: float = 1.0
    # How many owners have had jobs in the namespace lately. 0 if none of those jobs named its owner.
    recent_owners: int = 0
    # Why a local pool can't run containers at the moment, though a job needs it to. The backend sets it.
    container_error: str | None = None
    # Why the latest look-up of the pool's prices failed.
    price_error: str | None = None

    @property
    def only_watches(self) -> bool:
        return self.spec.scaling.mode == "Observe" and not self.traits.runs_while_observing

    @property
    def storage_names(self) -> tuple[str, ...]:
        """Two pools have the same storage if they share one of these names: a URL, or a PersistentVolumeClaim's."""
        storage = self.spec.storage
        if storage is None:
            return (DEFAULT_STORAGE_NAME,) if self.traits.brings_storage else ()
        names = []
        if storage.url and (url := storage.url.rstrip("/")):
            names.append(url)
        if storage.persistent_volume_claim:
            names.append(f"claim {storage.persistent_volume_claim}")
        return tuple(names)

    @property
    def has_storage(self) -> bool:
        return self.spec.storage is not None or self.traits.brings_storage


def stated_node(spec: PoolSpec, defaults: Resources) -> Resources:
    """What tasks may use of a node, with `defaults` for what the spec leaves out."""
    node = spec.node or Node()
    return Resources(
        node.cpu or defaults.cpu,
        defaults.memory if node.memory is None else node.memory,
        defaults.gpu if node.gpu is None else node.gpu,
    )
