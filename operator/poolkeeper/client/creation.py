"""Creates a submission's objects in the cluster, and updates its ConfigMaps for a reload."""

import contextlib
from collections.abc import Mapping

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import CONFLICT, ApiError, config_map_path, job_as_owner
from poolkeeper.client.job_view import JobView
from poolkeeper.client.session import Session
from poolkeeper.client.submission import Submission, data_fields
from poolkeeper.controller.cluster import Body
from poolkeeper.kube.cluster import collection_path

_MERGE = "application/strategic-merge-patch+json"


class _NameTaken(Problem):
    """A job of that name exists already."""


async def create(session: Session, submission: Submission) -> JobView:
    """Creates the ConfigMaps and then the job, since the operator reads the ConfigMaps at once.

    Nothing is left behind if the API server refuses the job.
    """
    # The owner is added only here, since someone else may apply the manifests of a dry run.
    submission = submission.with_owner(await session.user_name())
    if submission.config_maps:
        await _create_job(session, submission.job, dry_run=True)
    created = []
    try:
        for body in submission.config_maps:
            await _put_config_map(session, body, submission.job["metadata"]["name"])
            created.append(body["metadata"]["name"])
        job = await _create_job(session, submission.job, dry_run=False)
    except Problem as problem:
        # After no answer, or if another job took the name first, a job may be using the ConfigMaps.
        if isinstance(problem, ApiError):
            for name in created:
                await session.cluster.delete_config_map(session.namespace, name)
        raise
    sheet = job.spec.get("itemsFrom", {}).get("configMapKeyRef", {}).get("name")
    for name in {*created, *filter(None, [sheet])}:
        # A ConfigMap without an owner merely outlives its job, which is no reason to fail.
        with contextlib.suppress(Problem):
            await _add_owner_reference(session, name, job)
    return job


async def prepare_to_replace(session: Session, old_job: JobView, submission: Submission) -> None:
    """Raises `Problem` if the new job would be refused once the old one has gone. Frees the ConfigMaps for reuse."""
    name = old_job.name
    user_name = await session.user_name()
    if old_job.owner not in (None, user_name):
        advice = f"choose another name, or delete that job with: poolkeeper delete {name}"
        raise Problem(Reason.INVALID_SPEC, f"job {name} belongs to {old_job.owner!r}; {advice}")
    # The API server looks at the name last, so this error means that it has accepted the rest.
    with contextlib.suppress(_NameTaken):
        await _create_job(session, submission.with_owner(user_name).job, dry_run=True)
    for config_map in submission.config_maps:
        await _release_config_map(session, config_map["metadata"]["name"], old_job)


async def _release_config_map(session: Session, name: str, job: JobView) -> None:
    """Keeps Kubernetes from collecting the ConfigMap with the old job, which could happen after it has been reused."""
    data = await session.cluster.read_config_map(session.namespace, name)
    if data is None:
        return
    if names.SUBMITTED_LABEL not in data.labels:
        raise _someone_elses(name)
    patch = {"metadata": {"ownerReferences": [{"$patch": "delete", "uid": job.uid}]}}
    await session.connection.request("PATCH", config_map_path(session.namespace, name), patch, content_type=_MERGE)


def _someone_elses(name: str) -> Problem:
    return Problem(Reason.INVALID_SPEC, f"ConfigMap {name} is someone else's; give the job another name")


async def _create_job(session: Session, body: Body, dry_run: bool) -> JobView:
    path = collection_path(names.JOB_KIND, session.namespace)
    name = body["metadata"]["name"]
    query = {"fieldValidation": "Strict"}
    if dry_run:
        query["dryRun"] = "All"
    try:
        return JobView(await session.connection.request("POST", path, body, query=query))
    except ApiError as error:
        if error.status != CONFLICT:
            raise
        advice = "choose another name, rerun it, or submit with --replace"
        raise _NameTaken(Reason.INVALID_SPEC, f"job {name} exists already; {advice}") from None


async def _put_config_map(session: Session, body: Body, job_name: str) -> None:
    """Creates a ConfigMap, or replaces one that an earlier job of this name left.

    Replacing is safe, since other jobs that use the ConfigMap have pinned their own copies.
    """
    name = body["metadata"]["name"]
    request = session.connection.request
    try:
        await request("POST", config_map_path(session.namespace), body)
    except ApiError as error:
        if error.status != CONFLICT:
            raise
        meta = (await request("GET", config_map_path(session.namespace, name)))["metadata"]
        if names.SUBMITTED_LABEL not in meta.get("labels", {}):
            raise _someone_elses(name) from None
        other_owners = [owner for owner in meta.get("ownerReferences", []) if owner["name"] != job_name]
        metadata = body["metadata"] | {"ownerReferences": other_owners}
        await request("PUT", config_map_path(session.namespace, name), body | {"metadata": metadata})


async def _add_owner_reference(session: Session, name: str, job: JobView) -> None:
    """Makes the job an owner of a ConfigMap that `submit` created, so that it is deleted with its last job."""
    data = await session.cluster.read_config_map(session.namespace, name)
    if data and names.SUBMITTED_LABEL in data.labels:
        patch = {"metadata": {"ownerReferences": [job_as_owner(job.name, job.body["metadata"]["uid"])]}}
        await session.connection.request("PATCH", config_map_path(session.namespace, name), patch, content_type=_MERGE)


async def update_config_map(session: Session, name: str, values: Mapping[str, bytes], keep_others: bool) -> None:
    path = config_map_path(session.namespace, name)
    body = await session.connection.request("GET", path)
    fields = data_fields(values)
    for field in ("data", "binaryData"):
        others = {key: value for key, value in body.get(field, {}).items() if keep_others and key not in values}
        body[field] = others | fields.get(field, {})
    await session.connection.request("PUT", path, body)
