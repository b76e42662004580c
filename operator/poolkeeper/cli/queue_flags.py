"""The flags that say when a job's tasks run and what the job may spend, and the fields of a spec that they set."""

from collections.abc import Callable, Mapping
from typing import Any

import click
import durationpy

from poolkeeper.api import spellings
from poolkeeper.cli.task_flags import Spelled

DURATION = Spelled(spellings.duration)
_FLAGS = (
    click.option("--parallelism", type=click.IntRange(min=1), help="The most tasks at once."),
    click.option("--priority", type=int, help="Higher goes first."),
    click.option(
        "--finish-within",
        "--deadline",
        type=DURATION,
        help="A deadline such as 8h, from the job's submission or rerun.",
    ),
    click.option("--expected-task-duration", type=DURATION, help="A first guess, which saves Google a boot."),
    click.option(
        "--max-cost", type=float, help="Start nothing that would take the cost past this, at the pools' prices."
    ),
    click.option("--ttl", type=DURATION, help="Delete the job this long after it ends."),
)
_FIELDS = {
    "parallelism": "parallelism",
    "priority": "priority",
    "finish_within": "finishWithin",
    "expected_task_duration": "expectedTaskDuration",
    "max_cost": "maxCost",
}


def queue_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def queue_fields(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a job's spec for the flags that were given."""
    fields = {field: flags[name] for name, field in _FIELDS.items() if flags[name] is not None}
    if flags["ttl"]:
        fields["ttlSecondsAfterFinished"] = round(durationpy.from_str(flags["ttl"]).total_seconds())
    return fields
