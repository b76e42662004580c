"""The quota that one VM takes."""

import re

from poolkeeper.api.google import GoogleSpec
from poolkeeper.api.units import Resources
from poolkeeper.backends.google import disks, machines

_OWN_CPU_QUOTA = ("n2", "n2d", "c2", "c2d", "c3", "t2d", "t2a", "m1", "m2", "m3")
# Machines whose names start like this need GPU quota, and no CPU quota.
_BUILT_IN_GPUS = {
    "g2": "NVIDIA_L4_GPUS",
    "a2-highgpu": "NVIDIA_A100_GPUS",
    "a2-megagpu": "NVIDIA_A100_GPUS",
    "a2-ultragpu": "NVIDIA_A100_80GB_GPUS",
    **dict.fromkeys(("a3", "a4", "g4"), "GPUS_PER_GPU_FAMILY"),
}
_DISK_QUOTAS = {"pd-standard": "DISKS_TOTAL_GB", "hyperdisk-balanced": "HDB_TOTAL_GB"}
PROJECT_WIDE = ("CPUS_ALL_REGIONS", "GPUS_ALL_REGIONS")
# Each Batch job takes one of this quota, whatever its size.
PER_JOB = "REGIONAL_INSTANCE_GROUP_MANAGERS"


def _built_in_gpus(machine_type: str, node: Resources) -> int:
    if machine := machines.named(machine_type):
        return machine.gpu
    stated = re.search(r"-(\d+)g$", machine_type)
    return int(stated[1]) if stated else max(1, node.gpu)


def _cpu_metric(family: str) -> str:
    if family in ("n1", "e2", "custom"):
        return "CPUS"
    if family in _OWN_CPU_QUOTA:
        return f"{family.upper()}_CPUS"
    return "CPUS_PER_VM_FAMILY"


def vm_cost(google: GoogleSpec, node: Resources, scratch_bytes: int) -> dict[str, float]:
    machine = google.machine_type
    family, _, _ = machine.partition("-")
    cost: dict[str, float] = {"INSTANCES": 1}
    gpu_metric = next((metric for prefix, metric in _BUILT_IN_GPUS.items() if machine.startswith(prefix)), None)
    if gpu_metric:
        gpus = _built_in_gpus(machine, node)
        cost[gpu_metric] = gpus
        cost["GPUS_ALL_REGIONS"] = gpus
    else:
        cores = machines.cores(machine, node)
        cost[_cpu_metric(family)] = cores
        cost["CPUS_ALL_REGIONS"] = cores
    if google.gpu_type and node.gpu:
        model = google.gpu_type.removeprefix("nvidia-").removeprefix("tesla-").upper().replace("-", "_")
        cost[f"NVIDIA_{model}_GPUS"] = node.gpu
        cost["GPUS_ALL_REGIONS"] = node.gpu
    if google.network is None or google.network.external_ip:
        cost["IN_USE_ADDRESSES"] = 1
    cost[_DISK_QUOTAS.get(disks.kind(google), "SSD_TOTAL_GB")] = disks.size_gb(google, scratch_bytes)
    return cost


def spot_metric_of(metric: str) -> str | None:
    """The quota that a spot VM takes in place of `metric`, once the project has been granted any of that quota."""
    if metric.endswith("CPUS") or metric == "CPUS_PER_VM_FAMILY":
        return "PREEMPTIBLE_CPUS"
    return f"PREEMPTIBLE_{metric}" if metric.startswith("NVIDIA") else None
