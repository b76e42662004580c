"""Works out which VMs a job's definition asks for, and how much quota each of them uses."""

import math
from collections import Counter
from dataclasses import dataclass, field

from google.cloud import batch_v1

from poolkeeper.sandbox.google.behaviour import GoogleBehaviour
from poolkeeper.sandbox.google.machines import GPU_METRICS, Machine, choose_machine, find_machine
from poolkeeper.sandbox.google.validation import MAX_TASKS_PER_VM
from poolkeeper.sandbox.google.wire import Message, message_class, require

Model = batch_v1.AllocationPolicy.ProvisioningModel
LEAST_BOOT_DISK_GB = 30
BOOT_IMAGE_GB = 10
LOCAL_SSD_GB = 375


@dataclass(frozen=True)
class VmPlan:
    """The type, zone and quota cost of a job's VMs, or the error that keeps them from being created."""

    zone: str
    machine_type: str = ""
    model: int = Model.STANDARD
    tasks_per_vm: int = 1
    max_vms: int = 0
    cost: Counter[str] = field(default_factory=Counter)  # the quota that one VM uses, by standard metric
    # What Compute Engine will object to, after Batch has accepted the job.
    config_error: str | None = None
    # What Compute Engine objects to only when it creates the first VM.
    vm_creation_error: str | None = None

    @property
    def is_spot(self) -> bool:
        return self.model in (Model.SPOT, Model.PREEMPTIBLE)


def plan_vms(job: Message, region: str, behaviour: GoogleBehaviour) -> VmPlan:
    allocation = job.allocation_policy
    group = job.task_groups[0]
    needs = group.task_spec.compute_resource
    if allocation.instances:
        instance = allocation.instances[0]
    else:
        instance = message_class("AllocationPolicy").InstancePolicyOrTemplate()
    zones = [name.removeprefix("zones/") for name in allocation.location.allowed_locations if name.startswith("zones/")]
    zone = zones[0] if zones else f"{region}-a"
    policy = instance.policy
    template = instance.instance_template.split("/")[-1]
    if template and template not in behaviour.instance_templates:
        return VmPlan(zone, config_error=f"instance template {template} was not found")
    name = behaviour.instance_templates[template] if template else policy.machine_type
    machine = find_machine(name) if name else choose_machine(needs.cpu_milli, needs.memory_mib)
    if machine is None:
        require(name, "compute_resource field is invalid: no machine type can satisfy it")
        return VmPlan(zone, config_error=f"machine type {name} does not exist in zone {zone}")
    fit = machine.tasks_that_fit(needs.cpu_milli, needs.memory_mib)
    wanted = f"cpu_milli:{needs.cpu_milli} memory_mib:{needs.memory_mib}"
    require(fit, f'machine_type "{machine.name}" cannot satisfy compute_resource {wanted}')
    if unknown := [gpu.type_ for gpu in policy.accelerators if gpu.type_ not in GPU_METRICS]:
        return VmPlan(zone, config_error=f"accelerator type {unknown[0]} does not exist in zone {zone}")
    tasks_per_vm = min(group.task_count_per_node or fit, MAX_TASKS_PER_VM, group.parallelism)
    cost = _machine_cost(machine, policy) + _disk_cost(policy, needs.boot_disk_mib * tasks_per_vm)
    if not any(interface.no_external_ip_address for interface in allocation.network.network_interfaces):
        cost["IN_USE_ADDRESSES"] = 1
    model = policy.provisioning_model or Model.STANDARD
    vm_creation_error = None if template else _boot_disk_error(machine, policy.boot_disk)
    max_vms = 2000 if len(zones) == 1 else 4000
    return VmPlan(zone, machine.name, model, tasks_per_vm, max_vms, cost, vm_creation_error=vm_creation_error)


def _boot_disk_error(machine: Machine, disk: Message) -> str | None:
    kind = disk.type_ or "pd-balanced"
    # Generation 3 takes both types of disk. Older machines can't use Hyperdisk, and newer ones need it.
    if machine.generation != 3 and kind.startswith("hyperdisk") != (machine.generation > 3):
        return f"{kind} disk type cannot be used by {machine.name} machine type."
    if 0 < disk.size_gb < LEAST_BOOT_DISK_GB:
        return f"Requested disk size cannot be smaller than the image size ({LEAST_BOOT_DISK_GB} GB)."
    return None


def _machine_cost(machine: Machine, policy: Message) -> Counter[str]:
    cost = Counter(INSTANCES=1)
    if machine.cpu_metric:
        cost[machine.cpu_metric] = cost["CPUS_ALL_REGIONS"] = machine.cpus
    if machine.gpus:
        gpus = [(machine.gpu_type, machine.gpus)]
    else:
        gpus = [(gpu.type_, gpu.count) for gpu in policy.accelerators]
    for gpu_type, count in gpus:
        cost.update({GPU_METRICS[gpu_type]: count, "GPUS_ALL_REGIONS": count})
    return cost


def _disk_cost(policy: Message, extra_boot_mib: int) -> Counter[str]:
    boot_gb = policy.boot_disk.size_gb or max(LEAST_BOOT_DISK_GB, BOOT_IMAGE_GB + math.ceil(extra_boot_mib / 1024))
    disks = [(policy.boot_disk.type_ or "pd-balanced", boot_gb)]
    disks += [(disk.new_disk.type_ or "pd-standard", disk.new_disk.size_gb) for disk in policy.disks]
    cost: Counter[str] = Counter()
    for kind, size_gb in disks:
        if kind == "local-ssd":
            cost["LOCAL_SSD_TOTAL_GB"] += math.ceil(size_gb / LOCAL_SSD_GB) * LOCAL_SSD_GB
        elif kind.startswith("hyperdisk"):
            cost["HDB_TOTAL_GB"] += size_gb
        else:
            cost["DISKS_TOTAL_GB" if kind == "pd-standard" else "SSD_TOTAL_GB"] += size_gb
    return cost
