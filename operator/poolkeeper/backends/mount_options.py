"""Merges the default options for mounting a bucket with a user's options."""

import re
from collections.abc import Sequence


def merged(defaults: Sequence[str], own: Sequence[str]) -> list[str]:
    """Each of the user's `own` options replaces the default of the same name. The other defaults stay."""
    replaced = set(map(_name, own))
    return [*(option for option in defaults if _name(option) not in replaced), *own]


def _name(option: str) -> str:
    name, *_ = re.split(r"[=\s]", re.sub(r"^-o\s*", "", option))
    return name.lstrip("-").replace("_", "-")
