"""Checks that `{item}` in `outputs` gives each task a folder of its own, inside the storage."""

import re
from collections.abc import Mapping, Sequence

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.job import INDEX_PLACEHOLDER, ITEM_PLACEHOLDER, JobSpec
from poolkeeper.api.storage import OWN_FOLDER
from poolkeeper.jobs.items import Items

_PLACEHOLDERS = re.compile(f"{re.escape(ITEM_PLACEHOLDER)}|{re.escape(INDEX_PLACEHOLDER)}")
# Azure takes a backslash for a slash, and no bucket takes control characters.
_FORBIDDEN_CHARACTER = re.compile(r"[/\\\x00-\x1f\x7f]")
_LONGEST_NAME = 255
_SHOWN_CHARACTERS = 80


def check(spec: JobSpec, items: Items) -> None:
    """Raises `Problem` if an item makes no valid folder name, or two tasks would share a folder."""
    outputs = spec.outputs or ""
    if ITEM_PLACEHOLDER not in outputs:
        return
    if spec.matrix:
        _check_matrix(outputs, spec.matrix, len(items.items))
        return
    task_by_folder: dict[str, int] = {}
    for index, item in enumerate(items.items):
        folder = _checked_folder(outputs, item, index, f"the item of task {index}")
        if (other := task_by_folder.setdefault(folder, index)) != index:
            raise _problem(outputs, f"tasks {other} and {index} would share the folder {folder[:_SHOWN_CHARACTERS]!r}")


def _check_matrix(outputs: str, matrix: Mapping[str, Sequence[str]], count: int) -> None:
    """Checks the matrix's values one by one, since it can have a million combinations."""
    for name, values in matrix.items():
        for value in values:
            _checked_folder(outputs, f"{name}={value}", 0, "the matrix's value")
        is_ambiguous = any(f",{other}=" in value for other in matrix for value in values)
        if INDEX_PLACEHOLDER not in outputs and (is_ambiguous or len(set(values)) < len(values)):
            raise _problem(outputs, f"two values of {name} would share a folder")
    longest = ",".join(
        f"{name}={max(values, key=lambda value: len(value.encode()))}" for name, values in matrix.items()
    )
    _checked_folder(outputs, longest, count - 1, "the combination")


def _checked_folder(outputs: str, item: str, index: int, whose: str) -> str:
    parts = [part for part in outputs.split("/") if part not in ("", ".")]
    names = [
        _PLACEHOLDERS.sub(lambda found: item if found[0] == ITEM_PLACEHOLDER else str(index), part) for part in parts
    ]
    fault = ""
    if _FORBIDDEN_CHARACTER.search(item):
        fault = "holds a slash, a backslash or a control character"
    elif names[0] == OWN_FOLDER or any(name in ("", ".", "..") for name in names):
        fault = "is no name for a folder"
    elif any(len(name.encode(errors="surrogatepass")) > _LONGEST_NAME for name in names):
        fault = f"makes a name of over {_LONGEST_NAME} bytes"
    if fault:
        raise _problem(outputs, f"{whose}, {item[:_SHOWN_CHARACTERS]!r}, {fault}")
    return "/".join(names)


def _problem(outputs: str, cause: str) -> Problem:
    advice = f"use {INDEX_PLACEHOLDER} in place of {ITEM_PLACEHOLDER}"
    return Problem(Reason.INVALID_ITEMS, f"outputs is {outputs}, but {cause}; {advice}")
