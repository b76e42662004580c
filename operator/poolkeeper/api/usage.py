"""The spec of a BatchUsage, in which the operator keeps what a namespace's jobs have used.

A namespace has one for each month, named like `2027-01`, and one named `current`. A day is in `current` until it has
ended and has been copied to its month. For a moment it is in both, and then the rows in `current` are the ones to read.
"""

import base64
import json
import zlib
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from poolkeeper.api.model import Model

CURRENT = "current"
# These stand in a row's `owner`: for jobs without an owner, and for the cost that a pool has by itself.
NO_OWNER = ""
POOL_ITSELF = "(pool)"
# This stands for the runs, then the pools, and then the owners, of the smallest rows of a day that has too many.
OTHERS = "(others)"


class UsageRow(NamedTuple):
    """What one owner has used of one pool in one day, for one run of a workflow or outside any."""

    owner: str
    pool: str
    core_hours: float
    cost: float
    # How much more the same would have cost on dedicated nodes.
    saving: float
    # The node time that `cost` leaves out, since a cloud pool had no prices. It is stored only if there is any.
    unpriced_hours: float = 0.0
    # The jobs' label poolkeeper.dev/run. It too is stored only if there is one.
    run: str = ""


class UsageSpec(Model):
    """What a namespace's jobs have used, day by day."""

    format: Literal[1] = 1
    """The version of this format."""
    days: dict[str, str] = {}
    """By date in UTC: a row for each owner, pool and run, as compressed JSON. `poolkeeper usage` reads them."""
    serial: int = 0
    """In `current`: how many times it has been written."""
    accounts: str = ""
    """In `current`: each quota's spend, each owner's recent use, and how much of each job has been counted."""


def pack(value: object) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode())).decode()


def unpack(text: str) -> Any:
    """Raises ValueError if the text is damaged."""
    try:
        return json.loads(zlib.decompress(base64.b64decode(text)))
    except zlib.error as error:
        raise ValueError(str(error)) from None


def unpack_rows(text: str) -> list[UsageRow]:
    return [UsageRow(*row) for row in unpack(text)]


def packed_days(bodies: Iterable[dict[str, Any]]) -> dict[str, str]:
    """Returns each day once, given all the BatchUsages of one namespace."""
    days: dict[str, str] = {}
    for body in sorted(bodies, key=lambda body: body["metadata"]["name"] == CURRENT):
        days |= body["spec"].get("days", {})
    return days
