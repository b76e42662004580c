"""Works out a machine's CPUs, memory and GPUs from the name of its type."""

import re
from dataclasses import dataclass

CPU_METRICS = {
    **dict.fromkeys(["n1", "e2"], "CPUS"),
    **{family: f"{family.upper()}_CPUS" for family in ["n2", "n2d", "c2", "c2d", "c3", "t2d", "t2a"]},
    **dict.fromkeys(["n4", "c3d", "c4", "c4a", "c4d"], "CPUS_PER_VM_FAMILY"),
}
GPU_METRICS = {
    **{f"nvidia-tesla-{model}": f"NVIDIA_{model.upper()}_GPUS" for model in ["t4", "v100", "p4", "a100"]},
    "nvidia-a100-80gb": "NVIDIA_A100_80GB_GPUS",
    "nvidia-l4": "NVIDIA_L4_GPUS",
    "nvidia-h100-80gb": "GPUS_PER_GPU_FAMILY",
}
# Memory and sizes are those of the common families. A family with no ODD_ entry is assumed to match them.
GIB_PER_CPU = {"standard": 4, "highmem": 8, "highcpu": 1}
ODD_GIB_PER_CPU = {
    "n1-standard": 3.75,
    "n1-highmem": 6.5,
    "n1-highcpu": 0.9,
    "c4-standard": 3.75,
    "c4-highmem": 7.75,
    "c4d-standard": 3.875,
    **{f"{family}-highcpu": 2 for family in ["c2d", "c3", "c3d", "c4", "c4a", "n4"]},
}
USUAL_SIZES = (2, 4, 8, 16, 32, 48, 64, 80, 96, 128)
ODD_SIZES = {
    "n1": (1, 2, 4, 8, 16, 32, 64, 96),
    "e2": (2, 4, 8, 16, 32),
    "n2d": (*USUAL_SIZES, 224),
    "c2": (4, 8, 16, 30, 60),
    "c2d": (2, 4, 8, 16, 32, 56, 112),
    "c3": (4, 8, 22, 44, 88, 176),
    "c3d": (4, 8, 16, 30, 60, 90, 180, 360),
    "t2d": (1, 2, 4, 8, 16, 32, 48, 60),
    "t2a": (1, 2, 4, 8, 16, 32, 48),
}


@dataclass(frozen=True)
class Machine:
    """A Compute Engine machine type, with its size and the quota metric that its CPUs count against."""

    name: str
    cpus: int
    memory_mib: int
    cpu_metric: str | None  # GPU families need GPU quota only
    gpu_type: str = ""
    gpus: int = 0

    @property
    def generation(self) -> int:
        return 1 if self.name.startswith("custom") else int(self.name[1])

    def tasks_that_fit(self, cpu_milli: int, memory_mib: int) -> int:
        return min(self.cpus * 1000 // cpu_milli, self.memory_mib // memory_mib)


IRREGULAR_MACHINES = [
    Machine("c4-standard-2", 2, 7 * 1024, "CPUS_PER_VM_FAMILY"),
    *(Machine(f"e2-{size}", 2, gib * 1024, "CPUS") for size, gib in (("micro", 1), ("small", 2), ("medium", 4))),
    Machine("a2-megagpu-16g", 96, 1360 * 1024, None, "nvidia-tesla-a100", 16),
    *(Machine(f"g2-standard-{n}", n, n * 4096, None, "nvidia-l4", 1) for n in (4, 8, 12, 16, 32)),
    *(Machine(f"g2-standard-{n}", n, n * 4096, None, "nvidia-l4", n // 12) for n in (24, 48, 96)),
    *(Machine(f"a2-highgpu-{n}g", n * 12, n * 85 * 1024, None, "nvidia-tesla-a100", n) for n in (1, 2, 4, 8)),
    *(Machine(f"a2-ultragpu-{n}g", n * 12, n * 170 * 1024, None, "nvidia-a100-80gb", n) for n in (1, 2, 4, 8)),
    *(Machine(f"a3-highgpu-{n}g", n * 26, n * 234 * 1024, None, "nvidia-h100-80gb", n) for n in (1, 2, 4, 8)),
]


def find_machine(name: str) -> Machine | None:
    if irregular := next((machine for machine in IRREGULAR_MACHINES if machine.name == name), None):
        return irregular
    if custom := re.fullmatch(r"(?:(e2|n2|n2d|n4)-)?custom-([1-9]\d{0,2})-([1-9]\d{0,6})(?:-ext)?", name):
        cpus = int(custom[2])
        memory_mib = int(custom[3])
        valid = memory_mib % 256 == 0 and (cpus % 2 == 0 or (cpus == 1 and not custom[1]))
        return Machine(name, cpus, memory_mib, CPU_METRICS[custom[1] or "n1"]) if valid else None
    named = re.fullmatch(r"(\w+)-(standard|highmem|highcpu)-(\d{1,3})", name)
    if named and named[1] in CPU_METRICS and int(named[3]) in ODD_SIZES.get(named[1], USUAL_SIZES):
        family = named[1]
        kind = named[2]
        cpus = int(named[3])
        gib_per_cpu = ODD_GIB_PER_CPU.get(f"{family}-{kind}", GIB_PER_CPU[kind])
        return Machine(name, cpus, int(cpus * gib_per_cpu * 1024), CPU_METRICS[family])
    return None


def choose_machine(cpu_milli: int, memory_mib: int) -> Machine | None:
    """Return the smallest machine that holds one task, for a job that names no machine type."""
    for family in ("e2", "n2"):
        for cpus in USUAL_SIZES:
            for kind in ("standard", "highmem"):
                machine = find_machine(f"{family}-{kind}-{cpus}")
                if machine and machine.tasks_that_fit(cpu_milli, memory_mib):
                    return machine
    return None
