"""`Provider`: what the operator and the commands need of a type of backend, apart from a running pool.

Each backend's package has a module `provider`. That module must be quick to import, so it loads its SDK late.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.units import Resources
from poolkeeper.backends.accounts import Accounts
from poolkeeper.backends.kube_api import KubeApi
from poolkeeper.backends.output import ClusterAccess, OutputReader
from poolkeeper.backends.protocol import Backend, Host
from poolkeeper.clock import Clock
from poolkeeper.jobs.pool import Pool, Traits
from poolkeeper.planning.pace import Pace
from poolkeeper.settings import Settings

# Reads a Secret of the pool's namespace, or raises `Problem`.
SecretReader = Callable[[str], Awaitable[dict[str, str]]]


@dataclass
class Context:
    """The settings and services that all pools of one operator share."""

    settings: Settings
    pace: Pace = field(default_factory=Pace)
    clock: Clock = field(default_factory=Clock)
    accounts: Accounts = field(default_factory=Accounts)
    # Marks the cloud objects that this installation makes: lower-case letters, digits and dashes. Empty if unknown.
    installation: str = ""
    # None where kubernetes pools are off, or there is no real cluster.
    api: KubeApi | None = None


@dataclass(frozen=True)
class CloudObject:
    """A cloud object that this installation made, and that may cost money or quota."""

    # The type of object, such as "Azure Batch pool", and the object's id in the cloud.
    what: str
    id: str
    # The namespace of the ElasticPool or ArrayJob that the object was made for, and the uid in the object's name.
    namespace: str
    owner_uid: str
    # Set if the object belongs to a job: how the object names its pool. One of `Inventory.pool_marks`.
    pool_mark: str = ""


class PoolName(NamedTuple):
    """The identifiers from which the names and labels of a pool's cloud objects derive."""

    namespace: str
    name: str
    # The uid that names the pool's cloud objects.
    uid: str


class Inventory(Protocol):
    """Lists and removes the cloud objects that an installation has in one account."""

    @property
    def account(self) -> Hashable:
        """A key that is equal for pools that see the same objects. As text, it names the account."""

    async def cloud_objects(self) -> list[CloudObject]:
        """The account's objects that carry this installation's mark."""

    def pool_marks(self, pool: PoolName) -> tuple[str, ...]:
        """The values by which the cloud objects of the pool's jobs refer to the pool."""

    async def remove(self, cloud_object: CloudObject) -> None: ...

    async def close(self) -> None: ...


class NodePrices(NamedTuple):
    """A node's hourly list prices in US dollars."""

    # None if the machine can't be had as a spot node.
    spot: float | None
    dedicated: float


class PriceSource(Protocol):
    """A cloud's public list of prices."""

    def machine(self, pool: Pool) -> str | None:
        """Describes what the pool rents, in words that change whenever its prices would. None if not yet known."""

    async def look_up(self, pool: Pool, secret: SecretReader, context: Context) -> NodePrices:
        """Raises `Problem` if any part of the machine has no price."""


class Provider(ABC):
    """One type of backend, such as Azure or Google. It opens backends, output readers and inventories for pools."""

    # None where nodes are not rented.
    price_source: PriceSource | None = None

    @abstractmethod
    def traits(self, spec: PoolSpec) -> Traits: ...

    @abstractmethod
    def node_size_from_spec(self, spec: PoolSpec) -> Resources:
        """The size of a node, without asking a service."""

    @abstractmethod
    async def open(self, pool: Pool, host: Host, context: Context) -> Backend: ...

    @abstractmethod
    async def open_output(self, pool: Pool, secret: SecretReader, context: Context) -> OutputReader:
        """Open a reader for `poolkeeper logs`, whose user may not be allowed to read the Secret. Raises `Problem`."""

    def open_kept_output(self, logs: str, access: ClusterAccess) -> OutputReader | None:
        """Open output that can be read without a pool. None unless `logs`, from a job's status, is this provider's."""
        return None

    async def open_inventory(self, pool: Pool, secret: SecretReader, context: Context) -> Inventory | None:
        """None if this provider leaves nothing behind that costs money."""
        return None

    async def erase_kept(self, job_uid: str, context: Context) -> bool:
        """Remove what this provider keeps of a deleted job, even if the pool has gone. False if nothing was kept."""
        return False

    async def collect_garbage(self, owned_uids: Callable[[], Collection[str]], context: Context) -> None:
        """Remove what must not outlast its job, even if the job was abandoned."""
        return
