"""`spec.google` of an ElasticPool."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from poolkeeper.api.model import Model, ObjectName, Word, immutable
from poolkeeper.api.units import PositiveSeconds

_Name = Annotated[str, Field(max_length=63, pattern=r"^[a-z][a-z0-9-]*$")]


class BootDisk(Model):
    """The disk that each VM boots from, which also holds its tasks' scratch space."""

    size_gb: Annotated[int, Field(ge=10, le=65536)] | None = None
    """The disk's size in GB. A size under Google's minimum of 30 is raised to 30. Default: 10 GB plus each task's
    `resources.disk`, and at least 30."""
    type: Literal["pd-balanced", "pd-ssd", "pd-standard", "hyperdisk-balanced"] | None = None
    """The disk's type. Default: pd-balanced, which means hyperdisk-balanced on machines that take only Hyperdisk, such
    as N4."""
    image: Word | None = None
    """A VM image, such as batch-debian."""


class Network(Model):
    """Says how a pool's VMs are connected to a VPC network."""

    network: Word
    """The VPC network: its name, or projects/P/global/networks/N."""
    subnetwork: Word | None = None
    """The subnetwork: its name, or projects/P/regions/R/subnetworks/S."""
    external_ip: bool = True
    """Whether each VM gets an external address. Without one, VMs need Private Google Access or NAT, and a `subnetwork`
    unless the network is `default`."""


class GoogleSpec(Model):
    """Describes the VMs on which Google Batch runs a pool's tasks."""

    rules: ClassVar = immutable("project", "region")

    project: _Name
    """The id of the Google Cloud project."""
    region: _Name
    """The region that tasks run in, such as europe-west4."""
    machine_type: _Name
    """The VMs' machine type, such as n2-standard-8. With `instanceTemplate`, give the template's type."""
    credentials_secret: ObjectName | None = None
    """A Secret with a service-account key in `key.json`. Omitted: the operator's workload identity."""
    zones: Annotated[list[_Name], Field(max_length=8)] = []
    """Zones of the region that VMs may use. Default: all."""
    instance_template: Word | None = None
    """An instance template, which then decides machine, disks, network and whether VMs are spot."""
    gpu_type: _Name | None = None
    """The type of GPU to attach, such as nvidia-tesla-t4. Each VM gets `node.gpu` of them, or one if `node` is omitted.
    Not for machine types with built-in GPUs."""
    install_gpu_drivers: bool = True
    """Whether Batch installs drivers on nodes that have GPUs."""
    boot_disk: BootDisk = BootDisk()
    """Each VM's boot disk."""
    network: Network | None = None
    """The network that VMs join. Default: the project's default network, with external addresses."""
    service_account: Word | None = None
    """Email of the service account that VMs run as. Default: Compute Engine's."""
    labels: Annotated[dict[str, str], Field(max_length=32)] = {}
    """Labels for Batch jobs and VMs, which also appear on the bill. They are rewritten to fit Google's rules."""
    cloud_logging: bool = True
    """Whether task output goes to Cloud Logging. Without it, output is kept on the storage, if there is one."""
    quota_limits: Annotated[dict[str, Annotated[int, Field(ge=0)]], Field(max_length=32)] = {}
    """Limits by quota metric, for quotas that Compute Engine doesn't report, such as CPUS_PER_VM_FAMILY."""
    wave_duration: PositiveSeconds | None = None
    """How long one wave (one Batch job) should run. Edits and priorities take effect between waves. Default: 1h."""
    max_wave_tasks: Annotated[int, Field(ge=1, le=100_000)] = 100_000
    """The most tasks in one Batch job. Above 200, images need /bin/sh."""
    max_interruptions: Annotated[int, Field(ge=0, le=1000)] = 25
    """How many preemptions and VM faults one task may suffer before it fails."""
    extra_job_fields: dict[str, Any] | None = None
    """Any other fields of the Batch REST API's job, named as in that API. They can't replace what the operator sets."""
