"""Builds a job from the flags of `poolkeeper submit`, and creates or prints it."""

import asyncio
import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import yaml

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.cli import following, local_files, replacing, task_inputs
from poolkeeper.cli.local_files import Sources
from poolkeeper.cli.queue_flags import queue_fields
from poolkeeper.cli.task_flags import task_fields
from poolkeeper.cli.text import plural, printable
from poolkeeper.client import Client, JobView, SheetFile, outputs, pipeline
from poolkeeper.client.submission import Submission, prepare
from poolkeeper.controller.not_found import not_found
from poolkeeper.jobs.items import Items
from poolkeeper.jobs.sheet_rows import trim
from poolkeeper.jobs.sheets import format_by_name

_FIELDS = {"count": "count", "outputs": "outputs", "checkpoint_every": "checkpointEvery"}
_WHEN = {"after": "Succeeded", "after_any": "Ended", "after_each": "EachTask"}
_MAX_VARIABLES_SHOWN = 12
_SECONDS_FOR_OPERATOR = 0.5
_INHERITED_BY_AFTER_EACH = ("count", "items", "itemsFrom", "matrix")


def _split_names(given: Sequence[str]) -> list[str]:
    """Splits each value at commas, which is how Slurm separates names."""
    return [name.strip() for text in given for name in text.split(",") if name.strip()]


def _matrix_values(name: str, text: str) -> list[str]:
    values = list(map(trim, text.split(",")))
    has_next_name = re.search(r"[\s,]\w+=", text) and not re.match(r"[^\s,]*=", text)
    if has_next_name:
        raise click.UsageError(f"--matrix {name}={text} holds another name; put a space before it, outside any quotes")
    for value in values:
        if value.count('"') % 2 or any(value.count(left) != value.count(right) for left, right in ("()", "[]", "{}")):
            advice = "write NAME=A,B with no brackets, and put values that hold commas in a sheet"
            raise click.UsageError(f"--matrix splits at every comma, which gives {name} the value {value}; {advice}")
    return values


def _read_sheet(flags: Mapping[str, Any]) -> SheetFile:
    path: Path = flags["sheet"]
    sheet_format = flags["sheet_format"] or format_by_name(path.name)
    return SheetFile(local_files.read_sheet(path), sheet_format, flags["keep_all_rows"], flags["header"])


class Request:
    """The checked flags of one `poolkeeper submit`, with the sheet and files that they name read from disk."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        flags = {**flags, **{name: _split_names(flags[name]) for name in _WHEN}}
        self._flags = flags
        self._sources = Sources()
        self._pools = _split_names(flags["pool"])
        if flags["pool"] and not self._pools:
            raise click.UsageError("--pool has no name")
        if any(flags["name"] in flags[name] for name in _WHEN):
            raise click.UsageError(f"job {flags['name']} can't wait for itself; give it another name")
        stated = [name for name in ("count", "sheet", "matrix") if flags[name]]
        if len(stated) > 1:
            raise click.UsageError("choose one of --count, --sheet and --matrix")
        self.inherits_tasks = bool(flags["after_each"]) and not stated
        pairs = task_inputs.pairs("--matrix", flags["matrix"]).items()
        self._matrix = {name: _matrix_values(name, values) for name, values in pairs}
        self._default_count = {} if stated or self.inherits_tasks else {"count": 1}
        self._sheet = _read_sheet(flags) if flags["sheet"] else None
        if not self._sheet and (flags["sheet_format"] or flags["keep_all_rows"] or flags["header"] is not None):
            raise click.UsageError("--format, --header, --no-header and --keep-all-rows go with --sheet")
        if self._sheet and flags["sheet"].is_file():
            self._sources.sheet = os.path.abspath(flags["sheet"])
        self._sources.layout = local_files.lay_out(flags["files"], flags["command"])
        self._files = local_files.read_files(self._sources.layout) if flags["files"] else None
        program = flags["command"][0]
        if self._files is not None and program.startswith("./") and program[2:] not in self._files:
            raise click.UsageError(f"{program} is not among the files, which are: {', '.join(self._files)}")
        is_local_file = "/" in program and not os.path.isabs(program) and os.path.isfile(program)
        if is_local_file and self._files is None and not flags["image"]:
            raise click.UsageError(f"a task starts in an empty folder, so send the program along: --files {program}")

    def _spec(self) -> dict[str, Any]:
        flags = self._flags
        spec: dict[str, Any] = {"pools": self._pools} if len(self._pools) > 1 else {"pool": self._pools[0]}
        spec |= {field: flags[name] for name, field in _FIELDS.items() if flags[name] is not None} | self._default_count
        optional = {
            "matrix": self._matrix,
            "after": [{"job": job, "when": when} for name, when in _WHEN.items() for job in flags[name]],
            "env": task_inputs.variables(flags),
            "volumes": task_inputs.volumes(flags["volume"]),
        }
        stated = {name: value for name, value in optional.items() if value}
        return spec | queue_fields(flags) | stated | {"command": list(flags["command"])} | task_fields(flags)

    @property
    def needs_cluster(self) -> bool:
        """Whether even a dry run has to read from the cluster."""
        return not self._pools or self.inherits_tasks or outputs.needs_the_pool(self._spec())

    def print_dry_run(self, namespace: str | None) -> None:
        """Prints the manifests of a request that needs no cluster."""
        self._print_manifests(self._prepared(outputs.strip_own_pool_prefix(self._spec())), namespace)

    def _prepared(self, spec: Mapping[str, Any]) -> Submission:
        try:
            submission = prepare(self._flags["name"], spec, self._sheet, self._files)
        except Problem as problem:
            about = f"{self._flags['sheet']}: " if self._sheet and problem.cause.reason is Reason.INVALID_ITEMS else ""
            raise click.ClickException(printable(f"{about}{problem}")) from None
        for notice in submission.notices:
            click.echo(printable(f"Notice: {notice.message}"), err=True)
        if self._sheet and submission.items and (self._flags["dry_run"] or submission.items.header_is_assumed):
            click.echo(printable(_first_task(submission.items)), err=True)
        return submission

    def _print_manifests(self, submission: Submission, namespace: str | None) -> None:
        namespace_field = {"namespace": namespace} if namespace else {}
        bodies = [
            body | {"metadata": body["metadata"] | namespace_field}
            for body in (*submission.config_maps, submission.job)
        ]
        click.echo(yaml.dump_all(bodies, Dumper=_Dumper, sort_keys=False, allow_unicode=True), nl=False)
        if submission.tasks:
            click.echo(f"Job {self._flags['name']} would have {_tasks(submission.tasks)}", err=True)

    async def send(self, client: Client, stated_namespace: str | None) -> int:
        flags = self._flags
        self._pools = self._pools or [await _only_pool(client)]
        inherited = {}
        tasks = 0
        if self.inherits_tasks:
            upstream = await client.job(flags["after_each"][0])
            inherited = {name: upstream.spec[name] for name in _INHERITED_BY_AFTER_EACH if name in upstream.spec}
            tasks = upstream.status.total
        submission = self._prepared(await outputs.resolved(client.access, self._spec() | inherited))
        if flags["dry_run"]:
            self._print_manifests(submission, stated_namespace)
            return 0
        await self._require_matching_tasks(client, submission)
        tasks = submission.tasks or tasks
        missing = await self._missing(client)
        if flags["replace"]:
            await replacing.make_way_for(client, submission, tasks, missing)
        job = await client.create(submission)
        sheet_content = self._sheet.as_bytes if self._sheet else None
        self._sources.remember(job.body["metadata"]["uid"], sheet_content, self._files)
        with_tasks = f" with {_tasks(tasks)}" if tasks else ""
        click.echo(f"Submitted job {job.name}{with_tasks}")
        for description in missing:
            click.echo(f"Warning: {description}\nIf that is a typo, submit again with --replace", err=True)
        if flags["wait"] or flags["timeout"] is not None:
            return await following.follow(client, job, flags["timeout"], as_json=False)
        await _warn_if_refused(client, job)
        return 0

    async def _require_matching_tasks(self, client: Client, submission: Submission) -> None:
        """Refuses a job whose tasks don't pair up with those of its --after-each jobs.

        The operator checks this too, but only after the job has taken its name.
        """
        tasks = submission.tasks
        if not tasks:
            return
        for name in self._flags["after_each"]:
            with contextlib.suppress(Problem):
                upstream = await client.job(name)
                if (total := upstream.status.total) not in (0, tasks):
                    raise click.ClickException(f"--after-each needs equal counts: {tasks} here, {total} in job {name}")
                if submission.items and (
                    why := await pipeline.why_items_misaligned(client, submission.items, upstream)
                ):
                    raise click.ClickException(printable(why))

    async def _missing(self, client: Client) -> list[str]:
        """Describes the pools and upstream jobs that don't exist. A job waits until they are created."""
        wanted = {
            names.POOL_KIND: self._pools,
            names.JOB_KIND: [job for name in _WHEN for job in self._flags[name]],
        }
        cluster = client.access.cluster
        missing = []
        with contextlib.suppress(Problem):
            for kind, wanted_names in wanted.items():
                for name in wanted_names:
                    if await cluster.read(kind, client.namespace, name) is None:
                        existing = [meta["name"] async for meta in cluster.list_metadata(kind, client.namespace)]
                        missing.append(not_found(kind, name, existing))
        return missing


async def _only_pool(client: Client) -> str:
    listed = client.access.cluster.list_metadata(names.POOL_KIND, client.namespace)
    pools: list[str] = [meta["name"] async for meta in listed if not meta.get("deletionTimestamp")]
    if not pools:
        raise click.UsageError(f"namespace {client.namespace} has no pool; create one, or choose a namespace with -n")
    if len(pools) > 1:
        raise click.UsageError(f"choose with --pool among: {', '.join(sorted(pools))}")
    return pools[0]


async def _warn_if_refused(client: Client, job: JobView) -> None:
    """Gives the operator a moment to look at the job, since it fails one that can never run at once."""
    with contextlib.suppress(Problem, TimeoutError):
        async with asyncio.timeout(_SECONDS_FOR_OPERATOR):
            while not job.status.conditions:
                await asyncio.sleep(_SECONDS_FOR_OPERATOR / 10)
                job = await client.access.job_again(job)
    if (failed := job.condition("Failed")) and not job.status.start_time:
        click.echo(printable(f"Warning: the job has failed at once: {failed.message}"), err=True)


def _first_task(items: Items) -> str:
    variables = [f"{name}={value}" for name, value in items.variables(0).items()]
    shown = " ".join(variables[:_MAX_VARIABLES_SHOWN])
    if len(variables) > _MAX_VARIABLES_SHOWN:
        shown += " ..."
    advice = ". If the row above it is no header, use --no-header" if items.header_is_assumed else ""
    return f"The first task is row {items.row_number(0)}: {shown}{advice}"


def _tasks(count: int) -> str:
    return f"{count} {plural('task', count)}"


class _Dumper(yaml.SafeDumper):
    """Quotes strings that kubectl would read as a number or a boolean though PyYAML doesn't, such as 1e-3 and y."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        if "\n" in text:
            style = "|"
        elif len(text) > 1 and text[0].isalpha():
            style = None
        else:
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
