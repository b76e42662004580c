"""What a Python programmer passes, rewritten as a manifest has it. Whatever can't be is refused with `Problem`."""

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


def _refusal(where: str, value: object, wanted: str) -> Problem:
    """It names the value's type alone, since the value may be a secret."""
    return Problem(Reason.INVALID_SPEC, f"{where} takes {wanted}, not {type(value).__name__}")


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping)


def _as_list(where: str, value: Any, most: int = MAX_TASKS) -> list[Any]:
    if not _is_list(value):
        raise _refusal(where, value, "a list")
    values = [each for each, _ in zip(value, range(most + 1), strict=False)]
    if len(values) > most:
        raise Problem(Reason.INVALID_SPEC, f"{where} has more than {most} entries")
    # A set's order differs from one run of a program to the next, and a task's index must not.
    if not isinstance(value, Set):
        return values
    return sorted(values) if all(isinstance(each, Real) for each in values) else sorted(values, key=str)


def _as_mapping(where: str, value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise _refusal(where, value, "a dict")
    return value


def _as_text(where: str, value: object) -> str:
    """A number as Python prints it, so 1.0 stays 1.0."""
    # NumPy's truth values are not Python's.
    if type(value).__name__ in ("bool", "bool_"):
        return json.dumps(bool(value))
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if not isinstance(value, str | Number):
        raise _refusal(where, value, "text, numbers and paths")
    # The value of a string enum, and not its name.
    text = str.__str__(value) if isinstance(value, str) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Problem(Reason.INVALID_SPEC, f"{where} holds text that is not valid Unicode") from None
    return text


def as_texts_by_name(where: str, values: object) -> dict[str, str]:
    return {_as_text(where, name): _as_text(where, value) for name, value in _as_mapping(where, values).items()}


def _plain(where: str, value: Any) -> Any:
    """As JSON has it."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Mapping):
        return {_as_text(where, key): _plain(f"{where}.{key}", each) for key, each in value.items()}
    if _is_list(value):
        return [_plain(where, each) for each in _as_list(where, value)]
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Number) and hasattr(value, "__float__"):
        number = float(value)
        return int(number) if number.is_integer() else number
    return _as_text(where, value)


def _texts(where: str, values: object) -> list[str]:
    return [_as_text(where, each) for each in _as_list(where, values, MAX_ITEMS)]


def _matrix(where: str, matrix: object) -> dict[str, list[str]]:
    texts = {}
    for name, values in _as_mapping(where, matrix).items():
        listed = _as_list(f"{where}.{name}", values)
        texts[_as_text(where, name)] = ["None" if each is None else _as_text(where, each) for each in listed]
    return texts


def _env(where: str, env: object) -> list[Any]:
    if isinstance(env, Mapping):
        env = [{"name": name, "value": value} for name, value in env.items()]
    variables = [dict(_as_mapping(where, each)) for each in _as_list(where, env)]
    for variable in variables:
        if variable.get("value") is not None:
            variable["value"] = _as_text(where, variable["value"])
    return [_plain(where, each) for each in variables]


def _respelled(where: str, text: str, respell: Callable[[str], str]) -> str:
    try:
        return respell(text.strip())
    except ValueError as error:
        raise Problem(Reason.INVALID_SPEC, f"{where}: {error}") from None


def _duration(where: str, value: object) -> str:
    if isinstance(value, timedelta):
        return f"{value.days}d{value.seconds}s{value.microseconds // 1000}ms"
    if not isinstance(value, str):
        raise _refusal(where, value, 'a timedelta or text with a unit, such as "90min"')
    return _respelled(where, value, spellings.duration)


def _seconds(where: str, value: object) -> Any:
    return round(value.total_seconds()) if isinstance(value, timedelta) else _plain(where, value)


def _resources(where: str, given: object) -> Any:
    """What a manifest takes keeps its meaning there, so 4G is 4,000,000,000 bytes."""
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
    return [{"job": each} if isinstance(each, str) else _plain(where, each) for each in entries]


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
    """Also for a part of a spec. None stays None, which in an edit removes the field."""
    return {
        _as_text("spec", name): None if value is None else _FIELDS.get(name, _plain)(f"spec.{name}", value)
        for name, value in _as_mapping("spec", spec).items()
    }


def as_indexes(indexes: object) -> str:
    given = _as_list("indexes", indexes) if _is_list(indexes) else [indexes]
    return _respelled("indexes", ",".join(_as_text("indexes", each) for each in given), spellings.indexes)


def _as_bytes(where: str, content: object) -> bytes:
    if isinstance(content, bytes | bytearray | memoryview):
        return bytes(content)
    if not isinstance(content, str):
        raise _refusal(where, content, "bytes, text or a Path")
    return _as_text(where, content).encode()


def as_sheet(given: object) -> SheetFile:
    """With bytes for its content. It may read a file."""
    sheet = SheetFile(Path(given)) if isinstance(given, str | os.PathLike) else given
    if not isinstance(sheet, SheetFile):
        raise _refusal("sheet", given, "a SheetFile or a path")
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
    """From contents or `Path`s by name, or from paths that each go by their last name. It may read files."""
    if not isinstance(given, Mapping):
        paths = [Path(os.path.abspath(each)) for each in _texts("files", given if _is_list(given) else [given])]
        if len({path.name for path in paths}) < len(paths):
            raise Problem(Reason.INVALID_FILES, "two of the files have the same name; pass a dict of paths by name")
        given = {path.name: path for path in paths}
    by_name = {_as_text("files", name): content for name, content in given.items()}
    layout = {name: os.path.abspath(each) for name, each in by_name.items() if isinstance(each, os.PathLike)}
    try:
        found = disk.read_files(layout)
    except (OSError, ValueError) as error:
        raise Problem(Reason.INPUT_NOT_FOUND, f"the files can't be read: {error}") from None
    found.files.update({name: _as_bytes(f"file {name}", each) for name, each in by_name.items() if name not in layout})
    return found
