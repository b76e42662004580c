"""A kind of backend: what the operator and the commands need of it besides a running pool.

Each is a module `kind` in its backend's package. That module must be quick to import, so it loads its SDK late.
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
    """What all pools of one operator share."""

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

    # Such as "Azure Batch pool", and its id there.
    what: str
    id: str
    # The namespace of the ElasticPool or ArrayJob that it was made for, and the uid that names it.
    namespace: str
    owner_uid: str
    # For a job's: how it names its pool, one of `Inventory.pool_marks`.
    pool_mark: str = ""


class PoolName(NamedTuple):
    namespace: str
    name: str
    # The uid that names its cloud objects.
    uid: str


class Inventory(Protocol):
    """What an installation has in one account."""

    @property
    def account(self) -> Hashable:
        """The same for pools that see the same objects. As text, it names the account."""

    async def cloud_objects(self) -> list[CloudObject]:
        """Only those that carry this installation's mark."""

    def pool_marks(self, pool: PoolName) -> tuple[str, ...]:
        """How the objects that the pool makes for its jobs name it."""

    async def remove(self, cloud_object: CloudObject) -> None: ...

    async def close(self) -> None: ...


class Provider(ABC):
    @abstractmethod
    def traits(self, spec: PoolSpec) -> Traits: ...

    @abstractmethod
    def named_node(self, spec: PoolSpec) -> Resources:
        """The size of a node, without asking a service."""

    @abstractmethod
    async def open(self, pool: Pool, host: Host, context: Context) -> Backend: ...

    @abstractmethod
    async def open_output(self, pool: Pool, secret: SecretReader, context: Context) -> OutputReader:
        """For `poolkeeper logs`, whose user may not be allowed to read the pool's Secret. Raises `Problem`."""

    def open_kept_output(self, logs: str, access: ClusterAccess) -> OutputReader | None:
        """For output that needs no pool. None unless `logs`, from a job's status, is this kind's."""
        return None

    async def open_inventory(self, pool: Pool, secret: SecretReader, context: Context) -> Inventory | None:
        """None if it leaves nothing behind that costs money."""
        return None

    async def erase_kept(self, job_uid: str, context: Context) -> bool:
        """Remove what it keeps of a deleted job even when its pool has gone. False if it had nothing."""
        return False

    async def tidy(self, owned_uids: Callable[[], Collection[str]], context: Context) -> None:
        """Remove what must not outlast its job, even one that was abandoned."""
        return
