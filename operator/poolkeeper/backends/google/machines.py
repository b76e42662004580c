"""What a machine type's name tells about the machine."""

import math
import re

from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.units import Resources

_MIB = 2**20
_USUAL_GIB_A_CORE: dict[str, float] = {"standard": 4, "highmem": 8, "highcpu": 1}
_NEWER_GIB_A_CORE = _USUAL_GIB_A_CORE | {"highcpu": 2}
# By family: GiB a core for each kind, and the numbers of cores for which that holds. Compute is asked about the rest.
_FAMILIES: dict[str, tuple[dict[str, float], tuple[int, ...]]] = {
    "n1": ({"standard": 3.75, "highmem": 6.5, "highcpu": 0.9}, (2, 4, 8, 16, 32, 64, 96)),
    "e2": (_USUAL_GIB_A_CORE, (2, 4, 8, 16)),
    "n2": (_USUAL_GIB_A_CORE, (2, 4, 8, 16, 32, 48, 64, 80, 96)),
    "n2d": (_USUAL_GIB_A_CORE, (2, 4, 8, 16, 32, 48, 64, 80, 96)),
    "n4": (_NEWER_GIB_A_CORE, (2, 4, 8, 16, 32, 48, 64, 80)),
    "t2d": ({"standard": 4}, (1, 2, 4, 8, 16, 32, 48, 60)),
    "t2a": ({"standard": 4}, (1, 2, 4, 8, 16, 32, 48)),
    "c2": ({"standard": 4}, (4, 8, 16, 30, 60)),
    "c2d": (_NEWER_GIB_A_CORE, (2, 4, 8, 16, 32, 56, 112)),
    "c3": (_NEWER_GIB_A_CORE, (4, 8, 22, 44, 88, 176)),
    "c3d": (_NEWER_GIB_A_CORE, (4, 8, 16)),
    "c4": ({"standard": 3.75, "highcpu": 2}, (2, 4, 8, 16, 32, 48, 96)),
    "c4a": (_NEWER_GIB_A_CORE, (2, 4, 8, 16, 32, 48, 64)),
}
# Cores and GiB for each GPU.
_GPU_SERIES = {"a2-highgpu": (12, 85), "a2-ultragpu": (12, 170), "a3-highgpu": (26, 234)}
_G2_GPUS = {4: 1, 8: 1, 12: 1, 16: 1, 24: 2, 32: 1, 48: 4, 96: 8}


def _size(cores: int, gib: float, gpus: int = 0) -> Resources:
    return Resources(cores * 1000, int(gib * 1024) * _MIB, gpus)


_KNOWN = {
    **{
        f"{family}-{kind}-{cores}": _size(cores, cores * gib)
        for family, (kinds, sizes) in _FAMILIES.items()
        for kind, gib in kinds.items()
        for cores in sizes
    },
    **{
        f"{series}-{gpus}g": _size(cores * gpus, gib * gpus, gpus)
        for series, (cores, gib) in _GPU_SERIES.items()
        for gpus in (1, 2, 4, 8)
    },
    **{f"g2-standard-{cores}": _size(cores, cores * 4, gpus) for cores, gpus in _G2_GPUS.items()},
    "c4-standard-2": _size(2, 7),
    "n1-standard-1": _size(1, 3.75),
    "e2-standard-32": _size(32, 128),
    "e2-highcpu-32": _size(32, 32),
}


def named(machine_type: str) -> Resources | None:
    """The size of the whole VM with its built-in GPUs. None if the name doesn't tell for sure."""
    if custom := re.fullmatch(r"(?:([a-z0-9]+)-)?custom-([1-9]\d*)-([1-9]\d*)(?:-ext)?", machine_type):
        family = custom[1]
        cores = int(custom[2])
        mib = int(custom[3])
        gpus = _G2_GPUS.get(cores) if family == "g2" else 0
        if gpus is None:
            return None
        return Resources(cores * 1000, mib * _MIB, gpus)
    return _KNOWN.get(machine_type)


def with_attached_gpus(machine: Resources, spec: PoolSpec) -> Resources:
    """Add the attached GPUs. `gpuType` attaches `node.gpu` GPUs, or else one. An instance template may attach some."""
    assert spec.google
    stated = spec.node.gpu if spec.node else None
    if machine.gpu or not (spec.google.gpu_type or spec.google.instance_template):
        return machine
    if stated is not None:
        return machine._replace(gpu=stated)
    return machine._replace(gpu=1 if spec.google.gpu_type else 0)


def description(spec: PoolSpec) -> str:
    """Says what a pool rents, in words that change whenever its price would."""
    assert spec.google
    attached = with_attached_gpus(Resources(), spec).gpu
    gpus = f" with {attached} {spec.google.gpu_type or 'GPUs'}" if attached else ""
    return f"{spec.google.machine_type}{gpus} in {spec.google.region}"


def cores(machine_type: str, node: Resources) -> int:
    """The machine's cores, from its name if the name says, or else from what tasks may use of a node."""
    stated = re.search(r"(?:standard|highmem|highcpu|megamem|ultramem|hypermem|custom)-(\d+)", machine_type)
    return int(stated[1]) if stated else math.ceil(node.cores)


def generation(machine_type: str) -> int | None:
    """The machine's generation, which is the digit in its family's name."""
    if machine_type.startswith("custom-"):
        return 1
    # This machine is named with the third generation, but built like the fourth.
    if machine_type.startswith("a3-ultragpu"):
        return 4
    digit = re.match(r"[a-z](\d)[a-z]*-", machine_type)
    return int(digit[1]) if digit else None
