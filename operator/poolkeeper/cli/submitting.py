"""Builds a job from the flags of `poolkeeper submit`, and creates or prints it."""

import asyncio
import contextlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.job import JobSpec
from poolkeeper.cli import estimate, following, local_files, replacing, sbatch_flags, task_inputs
from poolkeeper.cli.local_files import Sources
from poolkeeper.cli.queue_flags import queue_fields
from poolkeeper.cli.task_flags import task_fields
from poolkeeper.cli.text import plural, printable
from poolkeeper.cli.yaml_text import as_yaml
from poolkeeper.client import Client, JobView, SheetFile, outputs, pipeline
from poolkeeper.client.pools import read_pool
from poolkeeper.client.secret_env import SecretEnv
from poolkeeper.client.submission import Submission, prepare
from poolkeeper.controller.not_found import not_found
from poolkeeper.jobs.items import Items
from poolkeeper.jobs.sheet_rows import trim
from poolkeeper.jobs.sheets import format_by_name
from poolkeeper.sbatch.job import SCRIPT_PATH

_FIELDS = {"count": "count", "outputs": "outputs", "checkpoint_every": "checkpointEvery"}
_WHEN = {"after": "Succeeded", "after_any": "Ended", "after_each": "EachTask"}
_MAX_VARIABLES_SHOWN = 12
_SECONDS_FOR_OPERATOR = 0.5
_SECONDS_FOR_ESTIMATE = 3.0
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
        self._sbatch = sbatch_flags.SbatchFlags(flags) if sbatch_flags.are_given(flags) else None
        self._sources = Sources()
        self._pools = _split_names(flags["pool"])
        if flags["pool"] and not self._pools:
            raise click.UsageError("--pool has no name")
        if any(flags["name"] in flags[name] for name in _WHEN):
            raise click.UsageError(f"job {flags['name']} can't wait for itself; give it another name")
        stated = [name for name in ("count", "sheet", "matrix") if flags[name]]
        if len(stated) > 1:
            raise click.UsageError("choose one of --count, --sheet and --matrix")
        self._states_tasks = bool(stated or (self._sbatch and self._sbatch.items))
        pairs = task_inputs.pairs("--matrix", flags["matrix"]).items()
        self._matrix = {name: _matrix_values(name, values) for name, values in pairs}
        self._sheet = _read_sheet(flags) if flags["sheet"] else None
        if not self._sheet and (flags["sheet_format"] or flags["keep_all_rows"] or flags["header"] is not None):
            raise click.UsageError("--format, --header, --no-header and --keep-all-rows go with --sheet")
        if self._sheet and flags["sheet"].is_file():
            self._sources.sheet = os.path.abspath(flags["sheet"])
        self._sources.layout = local_files.lay_out(flags["files"], flags["command"])
        self._files = local_files.read_files(self._sources.layout) if flags["files"] else None
        if self._sbatch and self._sbatch.script:
            self._sources.script = os.path.abspath(flags["script"])
            self._sources.script_demands = self._sbatch.script.demands
        elif not flags["chdir"]:
            self._require_program(flags["command"][0])

    def _require_program(self, program: str) -> None:
        if self._files is not None and program.startswith("./") and program[2:] not in self._files:
            raise click.UsageError(f"{program} is not among the files, which are: {', '.join(self._files)}")
        is_local_file = "/" in program and not os.path.isabs(program) and os.path.isfile(program)
        if is_local_file and self._files is None and not self._flags["image"]:
            raise click.UsageError(f"a task starts in an empty folder, so send the program along: --files {program}")

    @property
    def _inherits_tasks(self) -> bool:
        return bool(self._flags["after_each"]) and not self._states_tasks

    def _spec(self) -> dict[str, Any]:
        flags = self._flags
        spec: dict[str, Any] = {"pools": self._pools} if len(self._pools) > 1 else {"pool": self._pools[0]}
        spec |= {field: flags[name] for name, field in _FIELDS.items() if flags[name] is not None}
        if not (self._states_tasks or self._inherits_tasks):
            spec["count"] = 1
        optional = {
            "matrix": self._matrix,
            "after": [{"job": job, "when": when} for name, when in _WHEN.items() for job in flags[name]],
            "env": task_inputs.variables(flags),
            "volumes": task_inputs.volumes(flags["volume"]),
        }
        stated = {name: value for name, value in optional.items() if value}
        spec |= queue_fields(flags) | stated | {"command": list(flags["command"])} | task_fields(flags)
        return {field: value for field, value in spec.items() if value is not None}

    @property
    def needs_cluster(self) -> bool:
        """Whether even a dry run has to read from the cluster."""
        return bool(self._sbatch) or not self._pools or self._inherits_tasks or outputs.needs_the_pool(self._spec())

    def print_dry_run(self, namespace: str | None) -> Submission:
        """Prints the manifests of a request that needs no cluster."""
        submission = self._prepared(outputs.strip_own_pool_prefix(self._spec()), self._files)
        self._print_manifests(submission, namespace)
        return submission

    def _prepared(self, spec: Mapping[str, Any], files: Mapping[str, bytes] | None) -> Submission:
        try:
            submission = prepare(self._flags["name"], spec, self._sheet, files)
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
        click.echo(as_yaml(bodies), nl=False)
        if submission.tasks:
            click.echo(f"Job {self._flags['name']} would have {_tasks(submission.tasks)}", err=True)

    async def send(self, client: Client, stated_namespace: str | None) -> int:
        flags = self._flags
        async with contextlib.nullcontext() if flags["name"] else sbatch_flags.choosing_a_name():
            job = await self._create(client, stated_namespace)
        if job is None:
            return 0
        if flags["wait"] or flags["timeout"] is not None:
            with contextlib.redirect_stdout(sys.stderr if flags["parsable"] else sys.stdout):
                return await following.follow(client, job, flags["timeout"], as_json=False)
        await _warn_if_refused(client, job)
        return 0

    async def _create(self, client: Client, stated_namespace: str | None) -> JobView | None:
        """Returns None after a dry run."""
        flags = self._flags
        if self._sbatch:
            await self._fill_in_from_script(client, self._sbatch)
        self._pools = self._pools or [await _only_pool(client)]
        inherited = {}
        tasks = 0
        if self._inherits_tasks:
            upstream = await client.job(flags["after_each"][0])
            inherited = {name: upstream.spec[name] for name in _INHERITED_BY_AFTER_EACH if name in upstream.spec}
            tasks = upstream.status.total
        spec = await outputs.resolved(client.access, self._spec() | inherited)
        secret = None
        if self._sbatch:
            submission, secret = await self._prepared_with_sbatch(client, self._sbatch, spec)
        else:
            submission = self._prepared(spec, self._files)
        if flags["dry_run"]:
            self._print_manifests(submission, stated_namespace)
            await print_estimate(client, submission)
            return None
        await self._require_matching_tasks(client, submission)
        tasks = submission.tasks or tasks
        missing = await self._missing(client)
        if flags["replace"]:
            await replacing.make_way_for(client, submission, tasks, missing)
        job = await (secret.create_with(submission) if secret else client.create(submission))
        sheet_content = self._sheet.as_bytes if self._sheet else None
        self._sources.remember(job.body["metadata"]["uid"], sheet_content, self._files_to_reload)
        with_tasks = f" with {_tasks(tasks)}" if tasks else ""
        click.echo(job.name if flags["parsable"] else f"Submitted job {job.name}{with_tasks}")
        for description in missing:
            click.echo(f"Warning: {description}\nIf that is a typo, submit again with --replace", err=True)
        return job

    async def _fill_in_from_script(self, client: Client, sbatch: sbatch_flags.SbatchFlags) -> None:
        """Takes the name, the pools and the upstream jobs from the script, where no flag gives them."""
        flags = self._flags
        flags["name"] = flags["name"] or await sbatch.job_name(client)
        self._pools = await sbatch.pool_names(client, self._pools)
        for upstream_name in (job for name in _WHEN for job in flags[name]):
            if superseded := await sbatch_flags.why_superseded(client, upstream_name):
                click.echo(f"Warning: {superseded}", err=True)
        if not any(flags[name] for name in _WHEN):
            upstream_jobs = await sbatch.upstream_jobs(client)
            for name, when in _WHEN.items():
                flags[name] = [job for job, its_when in upstream_jobs if its_when == when]
        if any(flags["name"] in flags[name] for name in _WHEN):
            raise click.UsageError(f"job {flags['name']} can't wait for itself; give it another name")
        await sbatch.require_same_ids(client, flags["after_each"])

    async def _prepared_with_sbatch(
        self, client: Client, sbatch: sbatch_flags.SbatchFlags, spec: Mapping[str, Any]
    ) -> tuple[Submission, SecretEnv | None]:
        """Also returns the Secret for the submitter's variables, if the job gets any."""
        job = await sbatch.job(client, self._flags["name"], self._pools)
        completed = job.complete(sbatch.with_fields(spec, job.pools))
        await sbatch_flags.require_start_folder(client, job)
        secret = None
        if job.secret_env and self._flags["dry_run"]:
            job.notices.append("the YAML leaves out your variables, which would go in a Secret")
        elif job.secret_env:
            if not await client.may_create_secrets():
                advice = "add --sbatch=--export=NONE, and give what the script needs with --env"
                raise click.ClickException(f"your variables go in a Secret, which you may not create; {advice}")
            secret = SecretEnv(client.access, job.name, job.secret_env)
            completed["env"] += secret.variables
        submission = self._prepared(completed, (self._files or {}) | job.files)
        sbatch.print_notices(job)
        return submission.with_labels(sbatch.labels(job.job_id)), secret

    @property
    def _files_to_reload(self) -> dict[str, bytes] | None:
        if self._sbatch and self._sbatch.script:
            return (self._files or {}) | {SCRIPT_PATH: self._sbatch.script.content}
        return self._files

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
                    found = await cluster.read(kind, client.namespace, name)
                    if found and "deletionTimestamp" in found["metadata"]:
                        missing.append(f"{kind} {name} is being deleted")
                    elif found is None:
                        existing = [meta["name"] async for meta in cluster.list_metadata(kind, client.namespace)]
                        missing.append(not_found(kind, name, existing))
        return missing


async def print_estimate(client: Client, submission: Submission) -> None:
    job = JobSpec.model_validate(submission.job["spec"], by_name=False)
    if job.has_several_pools:
        click.echo("For the time and cost of a job with several pools, see poolkeeper simulate", err=True)
        return
    with contextlib.suppress(Problem, TimeoutError):
        async with asyncio.timeout(_SECONDS_FOR_ESTIMATE):
            pool = await read_pool(client.access, job.pool_names[0])
        if pool.node.cpu and submission.tasks:
            click.echo(estimate.describe(pool, job, submission.tasks), err=True)


async def _only_pool(client: Client) -> str:
    listed = client.access.cluster.list_metadata(names.POOL_KIND, client.namespace)
    pools: list[str] = [meta["name"] async for meta in listed if not meta.get("deletionTimestamp")]
    if not pools:
        raise click.UsageError(f"namespace {client.namespace} has no pool; see poolkeeper pool create, or use -n")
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
