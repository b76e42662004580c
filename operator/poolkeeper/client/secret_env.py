"""Variables whose values stay out of a job's spec, in a Secret that is deleted with the job."""

import contextlib
import secrets
from collections.abc import Mapping

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import ApiRefusal, job_as_owner
from poolkeeper.client import creation
from poolkeeper.client.access import Access
from poolkeeper.client.job_view import JobView
from poolkeeper.client.submission import Submission
from poolkeeper.controller.cluster import Body


class SecretEnv:
    def __init__(self, access: Access, job_name: str, values: Mapping[str, str]) -> None:
        self._access, self._values = access, values
        # An earlier job of this name may have left its Secret.
        self._name = f"{job_name}-env-{secrets.token_hex(3)}"
        self._collection = f"/api/v1/namespaces/{access.namespace}/secrets"

    @property
    def variables(self) -> list[Body]:
        """For the job's `env`."""
        return [{"name": key, "valueFrom": {"secretKeyRef": {"name": self._name, "key": key}}} for key in self._values]

    async def create_with(self, submission: Submission) -> JobView:
        """The Secret goes first, since the operator reads it at once. Nothing is left if the job is refused."""
        request, path = self._access.connection.request, f"{self._collection}/{self._name}"
        metadata = {"name": self._name, "labels": {names.TASK_ENV_LABEL: "true", names.SUBMITTED_LABEL: "true"}}
        await request("POST", self._collection, {"metadata": metadata, "stringData": dict(self._values)})
        try:
            job = await creation.create(self._access, submission)
        except Problem as problem:
            # With no answer, the job may exist and need it.
            if isinstance(problem, ApiRefusal) or problem.cause.reason is not Reason.KUBERNETES_UNAVAILABLE:
                with contextlib.suppress(Problem):
                    await request("DELETE", path)
            raise
        patch = {"metadata": {"ownerReferences": [job_as_owner(job.name, job.body["metadata"]["uid"])]}}
        try:
            await request("PATCH", path, patch, content_type="application/merge-patch+json")
        except Problem as problem:
            message = f"job {job.name} was made, but Secret {self._name} won't be deleted with it: {problem}"
            raise Problem(problem.cause.reason, message) from None
        return job
