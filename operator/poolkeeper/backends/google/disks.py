"""The type and size of a VM's boot disk."""

import math

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.google import GoogleSpec
from poolkeeper.backends.google import machines

LARGEST_GB = 65536
_SMALLEST_GB = 30
_SYSTEM_GB = 10
_PERSISTENT = "pd-balanced"
_HYPERDISK = "hyperdisk-balanced"
# This generation of machines takes both kinds of disk. Later ones take only Hyperdisk, and earlier ones never do.
_MIXED_GENERATION = 3


def _generation(google: GoogleSpec) -> int:
    return machines.generation(google.machine_type) or _MIXED_GENERATION


def kind(google: GoogleSpec) -> str:
    stated = google.boot_disk.type or _PERSISTENT
    # A stored pool may say pd-balanced though its user never did, since an older CRD had that default.
    if stated == _PERSISTENT and _generation(google) > _MIXED_GENERATION:
        return _HYPERDISK
    return stated


def check(google: GoogleSpec) -> None:
    generation = _generation(google)
    is_hyperdisk = kind(google) == _HYPERDISK
    if generation != _MIXED_GENERATION and is_hyperdisk != (generation > _MIXED_GENERATION):
        takes = f"{google.machine_type} takes {'no' if is_hyperdisk else 'only'} Hyperdisk"
        raise Problem(Reason.INVALID_SPEC, f"bootDisk.type is {kind(google)}, but {takes}; omit it")


def needed_gb(scratch_bytes: int) -> int:
    return _SYSTEM_GB + math.ceil(scratch_bytes / 2**30)


def size_gb(google: GoogleSpec, scratch_bytes: int = 0) -> int:
    """Batch adds the tasks' scratch space only to a disk of no stated size."""
    return max(_SMALLEST_GB, google.boot_disk.size_gb or needed_gb(scratch_bytes))


def body(google: GoogleSpec) -> dict[str, object]:
    size = {"sizeGb": size_gb(google)} if google.boot_disk.size_gb else {}
    return google.boot_disk.wire() | {"type": kind(google)} | size
