"""`spec.azure` of an ElasticPool."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from poolkeeper.api.model import Argument, Image, Model, ObjectName, Rule, Word, exactly_one_of, immutable
from poolkeeper.api.units import Seconds

_StorageAccount = Annotated[str, Field(pattern=r"^[a-z0-9]{3,24}$")]
_StorageName = Annotated[str, Field(pattern=r"^[a-z0-9-]{3,63}$")]
MountName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$")]
_ARM_PREFIX = r"^/subscriptions/[0-9a-fA-F-]{36}/resource[gG]roups/[A-Za-z0-9_()-][A-Za-z0-9._()-]*/providers"

OWNED_POOL_FIELDS = (
    "id",
    "vmSize",
    "taskSlotsPerNode",
    "enableAutoScale",
    "autoScaleFormula",
    "autoScaleEvaluationInterval",
    "targetDedicatedNodes",
    "targetLowPriorityNodes",
)


class NodeImage(Model):
    """The disk image that a pool's nodes boot, from the Marketplace or a Compute Gallery."""

    publisher: Word = "microsoft-dsvm"
    """Marketplace publisher."""
    offer: Word = "ubuntu-hpc"
    """Marketplace offer."""
    sku: Word = "2404"
    """Marketplace SKU."""
    version: Word = "latest"
    """Marketplace version."""
    id: Word | None = None
    """Resource id of a Compute Gallery image, used in place of the Marketplace fields."""
    node_agent_sku: Annotated[str, Field(max_length=128)] = "batch.node.ubuntu 24.04"
    """The Batch node agent that suits the image."""


class Registry(Model):
    """A private container registry, and how nodes log in to it."""

    server: Word
    """Host name of the registry."""
    credentials_secret: ObjectName | None = None
    """A Secret labelled for tasks, with `username` and `password`. Omitted: the pool's managed identity."""


class Containers(Model):
    """Says whether and how an Azure pool runs its tasks in containers."""

    enabled: bool = True
    """Whether tasks run in containers. Azure requires the same choice for all tasks of a pool."""
    default_image: Image = "ubuntu:24.04"
    """The image of jobs that name none."""
    run_as: Literal["Image", "BatchUser"] = "Image"
    """The user that a task runs as. `Image`: Batch's admin, which is root, in the image's working directory.
    `BatchUser`: Batch's non-admin user, in the task's folder on the node."""
    prefetch: Annotated[list[Image], Field(max_length=32)] = []
    """Images that each node pulls as it boots."""
    run_options: Annotated[list[Argument], Field(max_length=32)] = []
    """More arguments for `docker create`, such as `--shm-size=8g`."""
    registries: Annotated[list[Registry], Field(max_length=8)] = []
    """The private registries that nodes pull images from."""


class StartTask(Model):
    """A command that prepares each new node."""

    command: Annotated[list[Argument], Field(min_length=1, max_length=256)]
    """The command to run, with no shell, on the host of each new node before the node takes tasks."""
    elevated: bool = True
    """Whether the command runs as root."""


class StorageMount(Model):
    """A blob container or file share, and the credentials with which nodes mount it."""

    account: _StorageAccount
    """The name of the storage account."""
    name: _StorageName
    """The name of the blob container or file share."""
    credentials_secret: ObjectName | None = None
    """A Secret labelled for tasks, with `accountKey` (or `sasToken`, for blobs). Omitted: the managed identity."""


class Mount(Model):
    """A file system that every node mounts."""

    rules: ClassVar = [exactly_one_of("blob", "file_share", "nfs")]

    name: MountName
    """The name by which a job's `volumes[].poolMount` refers to this mount."""
    blob: StorageMount | None = None
    """A Blob Storage container."""
    file_share: StorageMount | None = None
    """An Azure Files share."""
    nfs: Word | None = None
    """An NFS export, as `server:/path`."""
    options: Annotated[str, Field(max_length=1024)] | None = None
    """Options of the mount command. A blob mount also gets `-o allow_other`. Default for a file share: open modes."""


class ManagedIdentity(Model):
    """The identity with which a pool's nodes reach other Azure services."""

    resource_id: Word
    """Resource id of a user-assigned managed identity for the nodes."""
    batch_account_id: Annotated[
        str, Field(max_length=512, pattern=rf"{_ARM_PREFIX}/Microsoft\.Batch/batchAccounts/[a-z0-9]+$")
    ]
    """Resource id of the Batch account. It is needed because only Resource Manager can give a pool an identity."""


class Outputs(Model):
    """Says where nodes upload what each task printed."""

    container_url: Annotated[
        str, Field(max_length=256, pattern=r"^https://[a-z0-9]{3,24}\.blob\.core\.windows\.net/[a-z0-9-]{3,63}$")
    ]
    """The Blob Storage container that receives each task's stdout.txt and stderr.txt."""
    credentials_secret: ObjectName | None = None
    """A Secret labelled for tasks, with `sasToken`. Omitted: the pool's managed identity."""


class AzureSpec(Model):
    """Describes an Azure Batch pool that the operator creates or adopts."""

    rules: ClassVar = [
        *immutable("endpoint", "poolId", "identity"),
        Rule(
            "has(self.vmSize) || has(self.poolId)",
            "vmSize is required unless poolId adopts a pool",
            "vmSize",
            lambda azure: azure.vm_size or azure.pool_id,
        ),
    ]

    endpoint: Annotated[
        str,
        Field(max_length=128, pattern=r"^(https://)?[a-z0-9]+\.[a-z0-9]+(\.privatelink)?\.batch\.azure\.com/?$"),
    ]
    """The Batch account's endpoint, such as https://myaccount.westeurope.batch.azure.com."""
    credentials_secret: ObjectName | None = None
    """A Secret with `accountName` and `accountKey`, or `tenantId`, `clientId` and `clientSecret`.
    Omitted: the operator's workload identity."""
    vm_size: Word | None = None
    """The size of the nodes' VMs, such as Standard_D8ds_v5."""
    pool_id: Annotated[str, Field(max_length=64, pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    """The id of an existing Batch pool to adopt. The operator manages only its scaling."""
    task_slots_per_node: Annotated[int, Field(ge=1, le=256)] | None = None
    """How many slots a node is divided into. Default: one slot for each core."""
    assumed_slots_per_task: Annotated[int, Field(ge=1, le=256)] | None = None
    """How many slots each task of another Batch client is assumed to take, when the operator has no fresher figure.
    Default: as many as the tasks that the operator last saw, or a whole node if the pool was idle."""
    image: NodeImage = NodeImage()
    """The nodes' disk image. The default has a container runtime and GPU drivers."""
    containers: Containers = Containers()
    """How tasks run in containers."""
    start_task: StartTask | None = None
    """A command that prepares each new node."""
    subnet_id: Word | None = None
    """Resource id of the subnet that nodes join."""
    mounts: Annotated[list[Mount], Field(max_length=10)] = []
    """File systems to mount on every node."""
    identity: ManagedIdentity | None = None
    """The nodes' managed identity."""
    outputs: Outputs | None = None
    """Where to upload task output, so that it is kept after its node is gone."""
    keep_task_files: Seconds | None = None
    """How long a node keeps an ended task's folder, with the output that `poolkeeper logs` shows. Default: 1d, or 1h
    if tasks work in that folder."""
    extra_pool_fields: dict[str, Any] | None = None
    """Any other fields of the Batch REST API's pool, named as in that API. They can't replace what the operator
    sets."""

    @property
    def host(self) -> str:
        return self.endpoint.removeprefix("https://").removesuffix("/")

    @property
    def account(self) -> str:
        return self.host.split(".")[0]
