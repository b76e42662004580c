"""Joins an sbatch script's options with the flags of `poolkeeper submit`, which override them."""

import asyncio
import contextlib
import fcntl
import getpass
import hashlib
import itertools
import json
import math
import os
import re
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.spellings import NO_TIME_LIMIT
from poolkeeper.api.units import UNLIMITED
from poolkeeper.cli.local_files import Sources
from poolkeeper.cli.text import printable
from poolkeeper.client import Client, JobView
from poolkeeper.client.pool_storage import open_pool_storage
from poolkeeper.client.pools import read_pool
from poolkeeper.jobs.pool import Pool
from poolkeeper.sbatch import start_folder, values
from poolkeeper.sbatch.directives import Directives
from poolkeeper.sbatch.job import SbatchJob
from poolkeeper.sbatch.options import Option, read_options
from poolkeeper.sbatch.script import SbatchScript

# Scripts use a job's id in the names of scratch folders and as a seed. So ids are far apart, and below 2^31.
_JOB_IDS = range(10**8, 2 * 10**9)
_LONGEST_NAME = 50


def are_given(flags: Mapping[str, Any]) -> bool:
    return any(flags[name] for name in ("script", "array", "chdir", "sbatch"))


class SbatchFlags:
    """The script and the sbatch options of one `poolkeeper submit`."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._flags = flags
        self.script = SbatchScript.read(flags["script"]) if flags["script"] else None
        options = list(self.script.options) if self.script else []
        for text in flags["sbatch"]:
            options += read_options(text, "--sbatch")
        options += [Option(name, flags[name], "the command line") for name in ("array", "chdir") if flags[name]]
        if flags["task_timeout"]:
            options = [option for option in options if option.name != "time"]
        self._directives = Directives(options)
        self._skipped = self._directives.skipped
        if self._directives.array and any(flags[name] for name in ("count", "sheet", "matrix")):
            raise click.UsageError("--array says which tasks there are, so leave out --count, --sheet and --matrix")
        for name in ("output", "error", "export"):
            if (option := self._directives.option(name)) and not self.script:
                raise option.refused("it goes with --script")
        if flags["files"] and start_folder.pool_of(self._directives.text("chdir")):
            raise click.UsageError(
                "tasks start in --chdir, where they won't see --files; copy those with poolkeeper cp"
            )

    @property
    def items(self) -> list[str] | None:
        array = self._directives.array
        return [str(task_id) for task_id in array.ids] if array else None

    def labels(self, job_id: int) -> dict[str, str]:
        labels = {names.SLURM_JOB_ID_LABEL: str(job_id)}
        if self.script:
            labels |= {names.SLURM_JOB_NAME_LABEL: self._base_name, names.SLURM_SCRIPT_LABEL: self._script_digest}
        return labels

    @property
    def _base_name(self) -> str:
        assert self.script
        return _as_job_name(self._directives.text("job-name") or Path(self.script.name).stem)

    @property
    def _script_digest(self) -> str:
        origin = (getpass.getuser(), os.getcwd(), os.path.abspath(self._flags["script"]), self._base_name)
        return hashlib.sha256(json.dumps(origin).encode()).hexdigest()[:32]

    async def job_name(self, client: Client) -> str:
        """Slurm's names need not be unique, so a script that is submitted again gets a number after its name.

        --replace takes the name of the newest job of the same script, and never that of a namesake.
        """
        base = self._base_name
        if self._flags["replace"] and (own := await _newest(client, names.SLURM_SCRIPT_LABEL, self._script_digest)):
            return own.name
        taken = {meta["name"] async for meta in client.access.cluster.list_metadata(names.JOB_KIND, client.namespace)}
        candidates = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
        return next(name for name in candidates if name not in taken)

    async def pool_names(self, client: Client, stated: Sequence[str]) -> list[str]:
        """The pools of --pool, or else that of --chdir, or else the partitions, if there are pools of those names."""
        partitions = (self._directives.text("partition") or "").split(",")
        chosen = list(stated or filter(None, [start_folder.pool_of(self._directives.text("chdir"))]))
        if not chosen and any(partitions):
            listed = client.access.cluster.list_metadata(names.POOL_KIND, client.namespace)
            existing = {meta["name"] async for meta in listed}
            chosen = [name for name in partitions if name in existing]
        if any(partitions) and not set(partitions).intersection(chosen):
            self._skipped.append("--partition")
        return chosen

    async def upstream_jobs(self, client: Client) -> list[tuple[str, str]]:
        """Each job that --dependency names, with its `when`.

        A number is the id that a job's tasks got. A --job-name stands for the newest job that has it.
        """
        found = []
        for word, when in self._directives.dependencies:
            if word.isdecimal():
                job = await _newest(client, names.SLURM_JOB_ID_LABEL, word)
            else:
                job = await _newest(client, names.SLURM_JOB_NAME_LABEL, _as_job_name(word))
            if job is None and word.isdecimal():
                message = f"--dependency: no job has the id {word}; name the job, as in --after trim"
                raise Problem(Reason.UPSTREAM_NOT_FOUND, message)
            found.append((job.name if job else word.lower().replace("_", "-"), when))
        return found

    async def require_same_ids(self, client: Client, upstream_names: Sequence[str]) -> None:
        """Slurm pairs tasks by their ids, and poolkeeper by their places in the array."""
        for name in upstream_names:
            upstream = await client.job(name)
            has_ids = any(variable["name"] == "SLURM_ARRAY_JOB_ID" for variable in upstream.spec.get("env", ()))
            if self.items and has_ids and upstream.spec.get("items") != self.items:
                raise Problem(Reason.UNEQUAL_COUNTS, f"to wait for each task of job {name}, give the same --array")

    async def job(self, client: Client, name: str, pool_names: Sequence[str]) -> SbatchJob:
        pools = [await read_pool(client.access, pool_name) for pool_name in pool_names]
        job_id = _JOB_IDS[secrets.randbelow(len(_JOB_IDS))]
        return SbatchJob(self._directives, self.script, name, job_id, pools, self._flags["skip_modules"])

    def with_fields(self, spec: Mapping[str, Any], pools: Sequence[Pool]) -> dict[str, Any]:
        """Adds what the options ask for to the spec, where no flag has set it."""
        directives = self._directives
        stated = spec.get("resources", {})
        gpus = stated.get("gpu", directives.gpus)
        cores = _cores(stated["cpu"]) * directives.processes if "cpu" in stated else directives.cores(gpus)
        memory = directives.memory(cores, gpus)
        if memory == 0:
            memory = _smallest_node_memory(pools)
        sizes = {"memory": memory, "disk": directives.disk}
        resources = {name: f"{math.ceil(size / values.MIB)}Mi" for name, size in sizes.items() if size}
        resources |= ({"gpu": gpus} if gpus else {}) | stated | {"cpu": f"{cores:g}"}
        fields = {
            "items": self.items,
            "parallelism": directives.array and directives.array.limit,
            "taskTimeout": directives.time_limit,
            "suspend": directives.option("hold") and True,
        }
        stated_fields = {name: value for name, value in fields.items() if value and value != NO_TIME_LIMIT}
        return stated_fields | dict(spec) | {"resources": resources}

    def print_notices(self, job: SbatchJob) -> None:
        notices = list(job.notices)
        if self._skipped:
            notices.insert(0, f"these have no effect here, and are skipped: {', '.join(self._skipped)}")
        if self.script and self.script.unread_lines:
            lines = ", ".join(map(str, self.script.unread_lines[:10]))
            notices.append(f"as in Slurm, #SBATCH is a comment if it is indented or after a command: line {lines}")
        for notice in notices:
            click.echo(printable(f"Notice: {notice}"), err=True)


def _as_job_name(slurm_name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", slurm_name.lower())[:_LONGEST_NAME].strip("-") or "sbatch"


async def _newest(client: Client, label: str, value: str) -> JobView | None:
    """Among the user's own jobs. Of two from the same second, the later has the higher number in its name."""
    jobs = await client.jobs(f"{label}={value}", mine=label != names.SLURM_JOB_ID_LABEL)
    return max(jobs, key=lambda job: (job.body["metadata"]["creationTimestamp"], len(job.name), job.name), default=None)


async def why_superseded(client: Client, upstream_name: str) -> str | None:
    """A script that was submitted again has another job name, which is easy to miss."""
    if len(upstream_name) > _LONGEST_NAME:
        return None
    newest = await _newest(client, names.SLURM_JOB_NAME_LABEL, _as_job_name(upstream_name))
    if newest is None or newest.name == upstream_name or _as_job_name(upstream_name) != upstream_name:
        return None
    return f"the newest job of the script {upstream_name} is {newest.name}, but this job waits for {upstream_name}"


@contextlib.asynccontextmanager
async def choosing_a_name() -> AsyncIterator[None]:
    """Submissions that this user starts at the same moment take turns, so that each finds a free name."""
    file = Sources.folder() / "lock"
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as lock:
        await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
        yield


def _cores(text: str) -> float:
    return float(text.removesuffix("m")) / 1000 if text.endswith("m") else float(text)


def _smallest_node_memory(pools: Sequence[Pool]) -> int | None:
    sizes = [pool.status.node.resources.memory for pool in pools if pool.status.node]
    smallest = min(sizes, default=UNLIMITED)
    return None if smallest == UNLIMITED else smallest // values.MIB * values.MIB


async def require_start_folder(client: Client, job: SbatchJob) -> None:
    """A task checks this too, but by then a node has been paid for. Not every user may read the storage, though."""
    pool = job.pools[0]
    if job.start is None or job.start.kind != "storage" or not job.start.path or pool.spec.kubernetes:
        return
    is_there = True
    with contextlib.suppress(Problem):
        async with open_pool_storage(client.access, pool.name, lambda _: None) as store:
            is_there = await store.is_folder(job.start.path)
    if not is_there:
        place = f"{pool.name}:{job.start.path}"
        message = f"{place} is not a folder; put the script's inputs there with: poolkeeper cp FOLDER {place}"
        raise Problem(Reason.INPUT_NOT_FOUND, message)
