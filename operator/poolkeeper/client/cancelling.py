"""Adds tasks to a job's `cancelIndexes`."""

import asyncio

from pyroaring import BitMap

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.job import MAX_INDEXES_LENGTH
from poolkeeper.backends.kube_api import CONFLICT, ApiError
from poolkeeper.client.job_view import JobView
from poolkeeper.client.session import Session
from poolkeeper.jobs.indexes import format_indexes, parse_indexes

_MOST_CONFLICTS = 20
_PAUSE_SECONDS = 0.05


def read_indexes(indexes: str) -> BitMap:
    """A range that runs backwards is a typing mistake, which could cancel many tasks."""
    for part in indexes.split(","):
        first, _, last = part.partition("-")
        if last and int(last) < int(first):
            raise Problem(Reason.INVALID_SPEC, f"the range {part} runs backwards, so nothing was cancelled; correct it")
    return parse_indexes(indexes)


async def cancel_tasks(session: Session, job: JobView, indexes: str) -> JobView:
    chosen = read_indexes(indexes)
    for _ in range(_MOST_CONFLICTS):
        try:
            return await _add_to_spec(session, job, chosen)
        except ApiError as error:
            if error.status != CONFLICT:
                raise
        await asyncio.sleep(_PAUSE_SECONDS)
        job = await session.job_again(job)
    raise Problem(Reason.KUBERNETES_UNAVAILABLE, f"job {job.name} kept changing, so nothing was cancelled; try again")


async def _add_to_spec(session: Session, job: JobView, chosen: BitMap) -> JobView:
    total = job.status.total or job.spec.get("count") or len(job.spec.get("items", ()))
    if 0 < total <= chosen.max():
        raise Problem(
            Reason.NO_SUCH_TASK, f"there is no task {chosen.max()}; job {job.name} has tasks 0 to {total - 1}"
        )
    text = format_indexes(chosen | job.to_cancel, MAX_INDEXES_LENGTH)
    if text.endswith("..."):
        message = (
            f"the cancelled tasks' indexes would take over {MAX_INDEXES_LENGTH:,} characters; cancel the whole job"
        )
        raise Problem(Reason.INVALID_SPEC, message)
    # With the version, the patch fails rather than drop the tasks that someone else has just cancelled.
    patch = {"metadata": {"resourceVersion": job.body["metadata"]["resourceVersion"]}, "spec": {"cancelIndexes": text}}
    return await session.patch_job(job.name, patch)
