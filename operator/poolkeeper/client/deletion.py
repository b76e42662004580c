"""Deletes jobs, and waits until they have gone."""

import asyncio

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.client.job_view import JobView
from poolkeeper.client.session import Session
from poolkeeper.kube.cluster import collection_path

_POLL_SECONDS = 0.2
_MAX_WAIT_SECONDS = 300.0


async def delete(session: Session, job: JobView) -> None:
    """Returns at once. Fails if another job has taken the name."""
    path = f"{collection_path(names.JOB_KIND, session.namespace)}/{job.name}"
    await session.connection.request("DELETE", path, {"preconditions": {"uid": job.uid}})


async def wait_until_gone(session: Session, job: JobView) -> None:
    """The job goes once the operator has ended its tasks."""
    try:
        async with asyncio.timeout(_MAX_WAIT_SECONDS):
            while await _exists(session, job):
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        advice = f"is an operator running? See poolkeeper status {job.name}"
        message = f"job {job.name} is being deleted, but has not gone yet, and its tasks may still run; {advice}"
        raise Problem(Reason.KUBERNETES_UNAVAILABLE, message) from None


async def _exists(session: Session, job: JobView) -> bool:
    body = await session.cluster.read(names.JOB_KIND, session.namespace, job.name)
    return body is not None and body["metadata"]["uid"] == job.uid
