"""Finds the jobs downstream of a job, and works out what a rerun of that job means for them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pyroaring import AbstractBitMap

from poolkeeper.api.conditions import Problem
from poolkeeper.api.job import JobSpec
from poolkeeper.client import history
from poolkeeper.client.client import Client
from poolkeeper.client.job_view import JobView
from poolkeeper.jobs import pairing
from poolkeeper.jobs.items import Items, listed_items


class SheetRef(NamedTuple):
    """The ConfigMap and key from which a job reads its sheet."""

    config_map: str
    key: str

    @classmethod
    def of(cls, job: JobView) -> "SheetRef":
        source = job.spec["itemsFrom"]["configMapKeyRef"]
        return cls(source["name"], source["key"])

    async def read(self, client: Client) -> bytes | None:
        data = await client.access.cluster.read_config_map(client.namespace, self.config_map)
        return data.values.get(self.key) if data else None


async def other_jobs(client: Client, job: JobView) -> list[JobView]:
    """The namespace's other jobs. Empty for a user who may not list jobs."""
    with contextlib.suppress(Problem):
        return [other for other in await client.jobs() if other.name != job.name]
    return []


def _downstream(name: str, jobs: Sequence[JobView], only_each_task: bool = False) -> Iterator[JobView]:
    """The jobs that follow job `name`, directly or through others, the nearest first."""

    def follows(job: JobView) -> bool:
        entries = job.spec.get("after", ())
        return any(entry["job"] in reached and (entry["when"] == "EachTask" or not only_each_task) for entry in entries)

    reached = {name}
    remaining = list(jobs)
    while found := list(filter(follows, remaining)):
        yield from found
        reached |= {job.name for job in found}
        remaining = [job for job in remaining if job.name not in reached]


async def downstream_with_same_sheet(client: Client, job: JobView, others: Sequence[JobView]) -> list[JobView]:
    """The jobs that follow `job` task by task, and whose ConfigMaps hold the same sheet as its own."""
    with_sheets = [other for other in others if "itemsFrom" in other.spec]
    own_sheet = await SheetRef.of(job).read(client)
    stages = _downstream(job.name, with_sheets, only_each_task=True)
    return [stage for stage in stages if await SheetRef.of(stage).read(client) == own_sheet]


def dependent_tasks(
    name: str, tasks: AbstractBitMap, others: Sequence[JobView]
) -> list[tuple[JobView, AbstractBitMap | None]]:
    """The jobs downstream of job `name`, each with its tasks that depend on `tasks`. None stands for all tasks."""
    downstream = list(_downstream(name, others))
    fully_affected: set[str] = set()
    # Several passes, since a job may follow one job task by task, and wait for all of another later in the list.
    for _ in downstream:
        partly_affected = {name, *(job.name for job in downstream)} - fully_affected
        for job in downstream:
            for entry in job.spec["after"]:
                waits_for_whole_job = entry["job"] in partly_affected and entry["when"] != "EachTask"
                if entry["job"] in fully_affected or waits_for_whole_job:
                    fully_affected.add(job.name)
    return [(job, None if job.name in fully_affected else tasks) for job in downstream]


async def why_items_misaligned(client: Client, items: Items, upstream: JobView) -> str:
    """Why a job with these items can't follow `upstream` task by task. Empty if it can, or if that isn't known yet."""
    upstream_items = listed_items(JobSpec.model_validate(upstream.spec, extra="ignore"))
    if "itemsFrom" in upstream.spec and upstream.status.total:
        upstream_items = await history.pinned_rows(client.access, upstream)
    if not upstream_items:
        return ""
    return pairing.why_items_misaligned(items, upstream_items, upstream.name)
