"""What a VM has, where the name of its size tells. The Batch API has no way to ask."""

import functools
import re

from poolkeeper.api.units import Resources

# Matches sizes such as D8lds_v5, or E8-4ds_v5, which has the memory of eight cores and four to run on.
_NAME = re.compile(r"(?P<family>[a-z]+)(?P<cores>\d+)(-(?P<active>\d+))?(?P<features>[a-z]*)_v(?P<version>\d+)")
# Matches Av2, Dv2, Dv3, Ev3 and F, but not their variants with premium storage.
_GENERATION_1 = re.compile(r"a\d+m?_v2|d\d+_v[23]|e\d+i?_v3|f\d+")
# The cores, GiB and GPUs of sizes whose names don't tell them.
_LISTED = {
    "nc4as_t4_v3": (4, 28, 1),
    "nc8as_t4_v3": (8, 56, 1),
    "nc16as_t4_v3": (16, 110, 1),
    "nc64as_t4_v3": (64, 440, 4),
    "nc24ads_a100_v4": (24, 220, 1),
    "nc48ads_a100_v4": (48, 440, 2),
    "nc96ads_a100_v4": (96, 880, 4),
    "nc40ads_h100_v5": (40, 320, 1),
    "nc80adis_h100_v5": (80, 640, 2),
    "nd96asr_v4": (96, 900, 8),
    "nd96amsr_a100_v4": (96, 1900, 8),
    "nd96isr_h100_v5": (96, 1900, 8),
    "nv36ads_a10_v5": (36, 440, 1),
    "nv72ads_a10_v5": (72, 880, 2),
}


@functools.lru_cache(maxsize=256)
def named(vm_size: str) -> Resources | None:
    name = vm_size.lower().removeprefix("standard_")
    if name in _LISTED:
        cores, gib, gpus = _LISTED[name]
        return Resources(cores * 1000, gib * 2**30, gpus)
    size = _NAME.fullmatch(name)
    if size and (ratio := _gib_a_core(size["family"], int(size["cores"]), size["features"], int(size["version"]))):
        return Resources(int(size["active"] or size["cores"]) * 1000, int(size["cores"]) * ratio * 2**30)
    return None


def image_needed(vm_size: str) -> str | None:
    """Describe the image that this size needs, or return None if an x64 image for Generation 2 VMs will boot."""
    name = vm_size.lower().removeprefix("standard_")
    size = _NAME.fullmatch(name)
    if size and "p" in size["features"]:
        return "one for Arm64"
    return "one for Generation 1 VMs" if _GENERATION_1.fullmatch(name) else None


def needs_grid_driver(vm_size: str) -> bool:
    return vm_size.lower().endswith("_a10_v5")


def _gib_a_core(family: str, cores: int, features: str, version: int) -> int | None:
    """Return None for old series, which follow no rule, and for a series' largest sizes, which have less per core."""
    is_arm = "p" in features
    if family == "d" and 3 <= version <= 7 and cores <= (48 if is_arm else 96):
        return 2 if "l" in features else 4
    if family == "e" and 3 <= version <= 7 and cores <= (20 if is_arm else 48):
        return 8
    if family == "f" and version in (6, 7):
        if "l" in features:
            return 2
        return 8 if "m" in features else 4
    return {("f", 2): 2, ("l", 2): 8, ("l", 3): 8}.get((family, version))
