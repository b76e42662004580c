"""The flags that say what each task gets, and the fields of a spec that they set."""

from collections.abc import Callable, Mapping
from typing import Any

import click
import durationpy

from poolkeeper.api import spellings


class Spelled(click.ParamType[str]):
    """A flag's type that rewrites what a user typed, such as Slurm's 02:00:00, in the form that a manifest takes."""

    def __init__(self, rewrite: Callable[[str], str]) -> None:
        self._rewrite = rewrite
        self.name = rewrite.__name__

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return self._rewrite(str(value).strip())
        except ValueError as error:
            self.fail(str(error), param, ctx)


# These may change while a job runs.
_SIZE_FLAGS = (
    click.option(
        "--cpu", "--cpus", "--cpus-per-task", "cpu", type=Spelled(spellings.cores), help="Cores for each task."
    ),
    click.option("--memory", "--mem", "memory", type=Spelled(spellings.size), help="For each task, such as 4G."),
    click.option("--gpu", "--gpus", "gpu", type=click.IntRange(min=0), help="GPUs for each task."),
    click.option("--disk", type=Spelled(spellings.size), help="Scratch space for each task, on Google or in a pod."),
    click.option("--retries", type=click.IntRange(min=0), help="More tries for a task that fails."),
    click.option(
        "--task-timeout",
        "--time",
        "task_timeout",
        type=Spelled(spellings.time_limit),
        metavar="DURATION",
        help="End a try that runs longer, such as 90min or 02:00:00. 0 means no limit.",
    ),
)
_OTHER_FLAGS = (
    click.option("--image", help="A container image."),
    click.option("--max-failed-tasks", type=click.IntRange(min=0), help="Stop once more than this many have failed."),
)
_RESOURCES = ("cpu", "memory", "gpu", "disk")
_FIELDS = {"image": "image", "retries": "retries", "task_timeout": "taskTimeout", "max_failed_tasks": "maxFailedTasks"}


def task_size_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    for flag in reversed(_SIZE_FLAGS):
        command = flag(command)
    return command


def task_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    for flag in reversed(_OTHER_FLAGS):
        command = flag(command)
    return task_size_flags(command)


def task_fields(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a job's spec for the flags that were given. None removes a field."""
    resources = {name: flags[name] for name in _RESOURCES if flags[name] is not None}
    fields = {field: flags[name] for name, field in _FIELDS.items() if flags.get(name) is not None}
    if fields.get("taskTimeout") == spellings.NO_TIME_LIMIT:
        fields["taskTimeout"] = None
    if resources:
        fields["resources"] = resources
    return fields


def _in_seconds(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    """Parses --timeout. A bare number is seconds, as for timeout(1) and unlike in Slurm."""
    if text is None:
        return None
    try:
        if text.replace(".", "", 1).isdigit():
            return float(text)
        return float(durationpy.from_str(spellings.duration(text)).total_seconds())
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


timeout_flag = click.option(
    "--timeout", metavar="DURATION", callback=_in_seconds, help="Follow it for at most this long, and then exit 124."
)
