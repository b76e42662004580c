"""`spec.matrix` of an ArrayJob."""

import json
import math
import re
from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

MAX_TASKS = 1_000_000
MAX_ITEM_LENGTH = 4096
_MAX_NAMES = 32


def variable_for(title: str) -> str | None:
    """The environment variable for a sheet's column or a matrix's name. None if it has no Latin letter or digit."""
    name = re.sub(r"[^A-Z0-9_]+", "_", title.upper()).strip("_")
    return f"TASK_ITEM_{name}" if name else None


class TruthValue(str):
    """The text `true` or `false`, where the manifest has a boolean."""


class NumberValue(str):
    """The text of a number, which YAML may have read from another spelling."""


def _text_of(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return TruthValue(json.dumps(value))
    return NumberValue(json.dumps(value))


def _as_text(name: str, values: Any) -> list[str]:
    if not isinstance(values, list) or not values or any(isinstance(value, dict | list | None) for value in values):
        raise ValueError(f"{name} needs a list of texts or numbers, such as [1, 2]")
    texts = list(map(_text_of, values))
    if any("\0" in text for text in texts):
        raise ValueError(f"a value of {name} holds a NUL character")
    return texts


def read_matrix(written: Any) -> dict[str, list[str]]:
    """Returns each name's values as text, sorted by name. Raises ValueError if the matrix is invalid."""
    if not isinstance(written, dict) or not 0 < len(written) <= _MAX_NAMES:
        raise ValueError(f"a matrix needs 1 to {_MAX_NAMES} names, each with a list of values")
    matrix = dict(sorted((str(name), _as_text(name, values)) for name, values in written.items()))
    variables = [variable_for(name) for name in matrix]
    if None in variables or len(set(variables)) < len(variables) or not all(map(str.isprintable, matrix)):
        raise ValueError(
            "each name in a matrix becomes a variable of its own; use names that differ in Latin letters or digits"
        )
    if (tasks := math.prod(map(len, matrix.values()))) > MAX_TASKS:
        raise ValueError(f"the matrix makes {tasks} tasks; the limit is {MAX_TASKS}, so split it over several jobs")
    if sum(len(name) + 2 + max(map(len, values)) for name, values in matrix.items()) > MAX_ITEM_LENGTH:
        raise ValueError(
            f"a combination is longer than the limit of {MAX_ITEM_LENGTH} characters; shorten the matrix's values"
        )
    return matrix


# A matrix's values may be of several types. A schema that said so would hide the field from the API server's rules.
Matrix = Annotated[
    dict[str, list[str]],
    PlainValidator(read_matrix),
    WithJsonSchema({"type": "object", "additionalProperties": True, "minProperties": 1, "maxProperties": _MAX_NAMES}),
]
