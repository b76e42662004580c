"""The jobs that come after one, and what a rerun of it means for them."""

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


class SheetPlace(NamedTuple):
    config_map: str
    key: str

    @classmethod
    def of(cls, job: JobView) -> "SheetPlace":
        source = job.spec["itemsFrom"]["configMapKeyRef"]
        return cls(source["name"], source["key"])

    async def read(self, client: Client) -> bytes | None:
        data = await client.access.cluster.read_config_map(client.namespace, self.config_map)
        return data.values.get(self.key) if data else None


async def other_jobs(client: Client, job: JobView) -> list[JobView]:
    """Empty for a user who may not list jobs."""
    with contextlib.suppress(Problem):
        return [other for other in await client.jobs() if other.name != job.name]
    return []


def _downstream(name: str, jobs: Sequence[JobView], only_each_task: bool = False) -> Iterator[JobView]:
    """The nearest come first."""

    def follows(job: JobView) -> bool:
        entries = job.spec.get("after", ())
        return any(each["job"] in reached and (each["when"] == "EachTask" or not only_each_task) for each in entries)

    reached, left = {name}, list(jobs)
    while found := list(filter(follows, left)):
        yield from found
        reached |= {job.name for job in found}
        left = [job for job in left if job.name not in reached]


async def stages_with_its_sheet(client: Client, job: JobView, others: Sequence[JobView]) -> list[JobView]:
    """The jobs that follow it task by task, and whose ConfigMaps hold the same sheet."""
    with_sheets = [other for other in others if "itemsFrom" in other.spec]
    own = await SheetPlace.of(job).read(client)
    stages = _downstream(job.name, with_sheets, only_each_task=True)
    return [stage for stage in stages if await SheetPlace.of(stage).read(client) == own]


def dependent_tasks(
    name: str, tasks: AbstractBitMap, others: Sequence[JobView]
) -> list[tuple[JobView, AbstractBitMap | None]]:
    """The jobs after one that runs `tasks`, each with its tasks that depend on those. None stands for all."""
    later = list(_downstream(name, others))
    wholly: set[str] = set()
    # A job may follow one job task by task, and all of another that comes later in this list.
    for _ in later:
        partly = {name, *(job.name for job in later)} - wholly
        for job in later:
            entries = job.spec["after"]
            if any(each["job"] in wholly or (each["job"] in partly and each["when"] != "EachTask") for each in entries):
                wholly.add(job.name)
    return [(job, None if job.name in wholly else tasks) for job in later]


async def why_out_of_order(client: Client, items: Items, upstream: JobView) -> str:
    """Empty if a job with these items can follow `upstream` task by task, or if that can't be told yet."""
    theirs = listed_items(JobSpec.model_validate(upstream.spec, extra="ignore"))
    if "itemsFrom" in upstream.spec and upstream.status.total:
        theirs = await history.pinned_rows(client.access, upstream)
    return pairing.why_out_of_order(items, theirs, upstream.name) if theirs else ""
