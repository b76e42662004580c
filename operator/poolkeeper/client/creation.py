"""Puts a submission in the cluster, and later sheets and files in its ConfigMaps."""

import contextlib
from collections.abc import Mapping

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import CONFLICT, ApiRefusal, config_map_path, job_as_owner
from poolkeeper.client.access import Access
from poolkeeper.client.job_view import JobView
from poolkeeper.client.submission import Submission, data_fields
from poolkeeper.controller.cluster import Body
from poolkeeper.kube.cluster import collection_path


async def create(access: Access, submission: Submission) -> JobView:
    """The ConfigMaps go first, since the operator reads them at once. Nothing is left if the job is refused."""
    if submission.config_maps:
        await _create_job(access, submission.job, dry_run=True)
    made = []
    try:
        for body in submission.config_maps:
            await _put(access, body, submission.job["metadata"]["name"])
            made.append(body["metadata"]["name"])
        job = await _create_job(access, submission.job, dry_run=False)
    except Problem as problem:
        # With no answer, or with a namesake that came first, a job may be using them.
        for name in made if isinstance(problem, ApiRefusal) else ():
            await access.cluster.delete_config_map(access.namespace, name)
        raise
    sheet = job.spec.get("itemsFrom", {}).get("configMapKeyRef", {}).get("name")
    for name in {*made, *filter(None, [sheet])}:
        # One that gets no owner only outstays its job.
        with contextlib.suppress(Problem):
            await _add_owner(access, name, job)
    return job


async def _create_job(access: Access, body: Body, dry_run: bool) -> JobView:
    path, name = collection_path(names.JOB_KIND, access.namespace), body["metadata"]["name"]
    query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
    try:
        return JobView(await access.connection.request("POST", path, body, query=query))
    except ApiRefusal as refusal:
        if refusal.status != CONFLICT:
            raise
        advice = f"choose another name, rerun it, or delete it with: kubectl delete ajob {name}"
        raise Problem(Reason.INVALID_SPEC, f"job {name} exists already; {advice}") from None


async def _put(access: Access, body: Body, job_name: str) -> None:
    """One that an earlier job of this name left is replaced. Other jobs that use it have their own copies."""
    name, request = body["metadata"]["name"], access.connection.request
    try:
        await request("POST", config_map_path(access.namespace), body)
    except ApiRefusal as refusal:
        if refusal.status != CONFLICT:
            raise
        meta = (await request("GET", config_map_path(access.namespace, name)))["metadata"]
        if names.SUBMITTED_LABEL not in meta.get("labels", {}):
            raise Problem(
                Reason.INVALID_SPEC, f"ConfigMap {name} is someone else's; give the job another name"
            ) from None
        sharing = [owner for owner in meta.get("ownerReferences", []) if owner["name"] != job_name]
        metadata = body["metadata"] | {"ownerReferences": sharing}
        await request("PUT", config_map_path(access.namespace, name), body | {"metadata": metadata})


async def _add_owner(access: Access, name: str, job: JobView) -> None:
    """A ConfigMap that `submit` made goes with the last job that uses it."""
    data = await access.cluster.read_config_map(access.namespace, name)
    if data and names.SUBMITTED_LABEL in data.labels:
        patch = {"metadata": {"ownerReferences": [job_as_owner(job.name, job.body["metadata"]["uid"])]}}
        merge = "application/strategic-merge-patch+json"
        await access.connection.request("PATCH", config_map_path(access.namespace, name), patch, content_type=merge)


async def update_config_map(access: Access, name: str, values: Mapping[str, bytes], keep_others: bool) -> None:
    path = config_map_path(access.namespace, name)
    body = await access.connection.request("GET", path)
    fields = data_fields(values)
    for part in ("data", "binaryData"):
        others = {key: each for key, each in body.get(part, {}).items() if keep_others and key not in values}
        body[part] = others | fields.get(part, {})
    await access.connection.request("PUT", path, body)
