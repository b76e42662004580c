"""Finds values in a spec that the API server accepts but nobody can have meant. They stop a job before a task runs."""

import re
from collections import Counter

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.api.job import INDEX_PLACEHOLDER, ITEM_PLACEHOLDER, JobSpec
from poolkeeper.api.matrix import NumberValue, TruthValue
from poolkeeper.api.storage import ON_POOL

_MIB = 2**20
_UNKNOWN_PLACEHOLDER = re.compile(r"\$[{(]?TASK_\w+[})]?|\{(?!item\}|index\})\w+\}")
_YAML_BOOLEANS = "YAML reads y, n, yes, no, on and off as truth values"


def size_in_bytes(field: str, size: int | None) -> Cause | None:
    if not size or size >= _MIB:
        return None
    return Cause(Reason.SIZE_IN_BYTES, f"{field} is only {size} bytes; give it a unit, such as 4000Mi or 4Gi")


def size_too_small(spec: JobSpec) -> Cause | None:
    resources = spec.resources
    return size_in_bytes("resources.memory", resources.memory) or size_in_bytes("resources.disk", resources.disk)


def check_matrix(spec: JobSpec) -> None:
    for name, values in (spec.matrix or {}).items():
        if name.lower() in ("true", "false"):
            advice = 'quote the name, as in "n": [1, 2]'
            raise Problem(Reason.INVALID_ITEMS, f"a name in matrix arrived as {name}, since {_YAML_BOOLEANS}; {advice}")
        truths = [value for value in values if isinstance(value, TruthValue)]
        if truths and len(truths) < len(values):
            cause = f"matrix.{name} has {truths[0]} among other values, and {_YAML_BOOLEANS}"
            raise Problem(Reason.INVALID_ITEMS, f'{cause}; quote each of them, as in ["x", "y"]')
        numbers = Counter(value for value in values if isinstance(value, NumberValue))
        if twice := next((number for number, count in numbers.items() if count > 1), None):
            cause = f"matrix.{name} has the number {twice} twice, and YAML reads 1.10 as 1.1 and 010 as 8"
            raise Problem(Reason.INVALID_ITEMS, f"{cause}; quote each value")


def is_an_address(outputs: str) -> bool:
    """Whether `outputs` is a URL, POOL:path or a path from a home folder, and so not the name of a folder."""
    return bool(ON_POOL.fullmatch(outputs) or re.match("[A-Za-z][A-Za-z0-9+]*://|~(/|$)", outputs))


def check_outputs(spec: JobSpec) -> None:
    if spec.outputs and is_an_address(spec.outputs):
        cause = f"outputs is {spec.outputs!r}, but it takes a folder inside the pool's storage, such as results"
        raise Problem(Reason.INVALID_SPEC, f"{cause}; write ./ before a name that is meant as it stands")
    if unknown := _UNKNOWN_PLACEHOLDER.search(spec.outputs or ""):
        advice = f"only {ITEM_PLACEHOLDER} and {INDEX_PLACEHOLDER} give each task a folder"
        raise Problem(Reason.INVALID_SPEC, f"outputs holds {unknown[0]}, which nothing replaces; {advice}")
