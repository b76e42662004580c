"""Converts a program's Python values to the forms that a manifest has. Raises `Problem` where it can't."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Mapping, Set
from datetime import date, timedelta
from numbers import Integral, Number, Real
from pathlib import Path
from typing import Any

from poolkeeper.api import spellings
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.job import MAX_ITEMS
from poolkeeper.api.matrix import MAX_TASKS
from poolkeeper.api.units import is_size
from poolkeeper.client import disk
from poolkeeper.client.sheet_file import SheetFile
from poolkeeper.jobs.sheets import format_by_name

_FORMATS = {"lines": "Lines", "csv": "CSV", "tsv": "TSV"}


def _wrong_type(where: str, value: object, wanted: str) -> Problem:
    """The error names only the value's type, since the value may be a secret."""
    return Problem(Reason.INVALID_SPEC, f"{where} takes {wanted}, not {type(value).__name__}")


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping)


def _as_list(where: str, value: Any, max_length: int = MAX_TASKS) -> list[Any]:
    if not _is_list(value):
        raise _wrong_type(where, value, "a list")
    values = [element for element, _ in zip(value, range(max_length + 1), strict=False)]
    if len(values) > max_length:
        raise Problem(Reason.INVALID_SPEC, f"{where} has more than {max_length} entries")
    # A set's order differs from one run of a program to the next, and a task's index must not.
    if not isinstance(value, Set):
        return values
    if all(isinstance(element, Real) for element in values):
        return sorted(values)
    return sorted(values, key=str)


def _as_mapping(where: str, value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise _wrong_type(where, value, "a dict")
    return value


def _as_text(where: str, value: object) -> str:
    """Converts a value to text. A number is written as Python prints it, so 1.0 stays 1.0."""
    # By the type's name, since NumPy's booleans are not instances of bool.
    if type(value).__name__ in ("bool", "bool_"):
        return json.dumps(bool(value))
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if not isinstance(value, str | Number):
        raise _wrong_type(where, value, "text, numbers and paths")
    # For a string enum, str.__str__ gives the member's value, and not its name.
    text = str.__str__(value) if isinstance(value, str) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Problem(Reason.INVALID_SPEC, f"{where} holds text that is not valid Unicode") from None
    return text


def as_texts_by_name(where: str, values: object) -> dict[str, str]:
    return {_as_text(where, name): _as_text(where, value) for name, value in _as_mapping(where, values).items()}


def _plain(where: str, value: Any) -> Any:
    """Converts a value, and all that is nested in it, to JSON's types."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Mapping):
        return {_as_text(where, key): _plain(f"{where}.{key}", element) for key, element in value.items()}
    if _is_list(value):
        return [_plain(where, element) for element in _as_list(where, value)]
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Number) and hasattr(value, "__float__"):
        number = float(value)
        return int(number) if number.is_integer() else number
    return _as_text(where, value)


def _texts(where: str, values: object) -> list[str]:
    return [_as_text(where, value) for value in _as_list(where, values, MAX_ITEMS)]


def _matrix(where: str, matrix: object) -> dict[str, list[str]]:
    texts = {}
    for name, values in _as_mapping(where, matrix).items():
        listed = _as_list(f"{where}.{name}", values)
        texts[_as_text(where, name)] = ["None" if value is None else _as_text(where, value) for value in listed]
    return texts


def _env(where: str, env: object) -> list[Any]:
    if isinstance(env, Mapping):
        env = [{"name": name, "value": value} for name, value in env.items()]
    variables = [dict(_as_mapping(where, entry)) for entry in _as_list(where, env)]
    for variable in variables:
        if variable.get("value") is not None:
            variable["value"] = _as_text(where, variable["value"])
    return [_plain(where, entry) for entry in variables]


def _respelled(where: str, text: str, respell: Callable[[str], str]) -> str:
    try:
        return respell(text.strip())
    except ValueError as error:
        raise Problem(Reason.INVALID_SPEC, f"{where}: {error}") from None


def _duration(where: str, value: object) -> str:
    if isinstance(value, timedelta):
        return f"{value.days}d{value.seconds}s{value.microseconds // 1000}ms"
    if not isinstance(value, str):
        raise _wrong_type(where, value, 'a timedelta or text with a unit, such as "90min"')
    return _respelled(where, value, spellings.duration)


def _seconds(where: str, value: object) -> Any:
    return round(value.total_seconds()) if isinstance(value, timedelta) else _plain(where, value)


def _resources(where: str, given: object) -> Any:
    """A size that is valid in a manifest keeps the meaning it has there, so 4G is 4,000,000,000 bytes."""
    resources = _plain(where, _as_mapping(where, given))
    for name in ("memory", "disk"):
        if isinstance(size := resources.get(name), str) and not is_size(size):
            resources[name] = _respelled(f"{where}.{name}", size, spellings.size)
    if isinstance(cores := resources.get("cpu"), str):
        with contextlib.suppress(ValueError):
            resources["cpu"] = spellings.cores(cores)
    return resources


def _after(where: str, jobs: object) -> list[Any]:
    entries = [jobs] if isinstance(jobs, str) else _as_list(where, jobs)
    return [{"job": entry} if isinstance(entry, str) else _plain(where, entry) for entry in entries]


_FIELDS: dict[str, Callable[[str, Any], Any]] = {
    "command": _texts,
    "items": _texts,
    "matrix": _matrix,
    "env": _env,
    "after": _after,
    "resources": _resources,
    "taskTimeout": _duration,
    "finishWithin": _duration,
    "expectedTaskDuration": _duration,
    "checkpointEvery": _duration,
    "ttlSecondsAfterFinished": _seconds,
}


def as_spec(spec: object) -> dict[str, Any]:
    """Converts a spec, or a part of one. None stays None, which in an edit removes the field."""
    converted: dict[str, Any] = {}
    for name, value in _as_mapping("spec", spec).items():
        field = _as_text("spec", name)
        if value is None:
            converted[field] = None
        else:
            convert = _FIELDS.get(name, _plain)
            converted[field] = convert(f"spec.{name}", value)
    return converted


def as_indexes(indexes: object) -> str:
    given = _as_list("indexes", indexes) if _is_list(indexes) else [indexes]
    return _respelled("indexes", ",".join(_as_text("indexes", index) for index in given), spellings.indexes)


def _as_bytes(where: str, content: object) -> bytes:
    if isinstance(content, bytes | bytearray | memoryview):
        return bytes(content)
    if not isinstance(content, str):
        raise _wrong_type(where, content, "bytes, text or a Path")
    return _as_text(where, content).encode()


def as_sheet(given: object) -> SheetFile:
    """Converts to a `SheetFile` whose content is bytes. This may read a file, and so block."""
    sheet = SheetFile(Path(given)) if isinstance(given, str | os.PathLike) else given
    if not isinstance(sheet, SheetFile):
        raise _wrong_type("sheet", given, "a SheetFile or a path")
    if sheet.format is not None:
        sheet = sheet._replace(format=_FORMATS.get(str(sheet.format).lower(), sheet.format))  # type: ignore[arg-type]
    if isinstance(sheet.content, str) and "\n" not in sheet.content:
        raise Problem(Reason.INVALID_SPEC, "a SheetFile's text has no line break; if it is a file's name, pass a Path")
    if not isinstance(sheet.content, os.PathLike):
        return sheet._replace(content=_as_bytes("sheet", sheet.content))
    try:
        with open(sheet.content, "rb") as file:
            content = disk.read_sheet_bytes(file)
    except (OSError, ValueError) as error:
        raise Problem(Reason.INPUT_NOT_FOUND, f"the sheet can't be read: {error}") from None
    return sheet._replace(content=content, format=sheet.format or format_by_name(os.fspath(sheet.content)))


def as_files(given: object) -> disk.FoundFiles:
    """Converts `files`: a dict of contents or `Path`s by name, or paths that each go by their base name.

    This may read files, and so block.
    """
    if not isinstance(given, Mapping):
        paths = [Path(os.path.abspath(path)) for path in _texts("files", given if _is_list(given) else [given])]
        if len({path.name for path in paths}) < len(paths):
            raise Problem(Reason.INVALID_FILES, "two of the files have the same name; pass a dict of paths by name")
        given = {path.name: path for path in paths}
    by_name = {_as_text("files", name): content for name, content in given.items()}
    layout = {name: os.path.abspath(content) for name, content in by_name.items() if isinstance(content, os.PathLike)}
    try:
        found = disk.read_files(layout)
    except (OSError, ValueError) as error:
        raise Problem(Reason.INPUT_NOT_FOUND, f"the files can't be read: {error}") from None
    found.files.update(
        {name: _as_bytes(f"file {name}", content) for name, content in by_name.items() if name not in layout}
    )
    return found
