"""Variables whose values stay out of a job's spec, in a Secret that is deleted with the job."""

import contextlib
import secrets
from collections.abc import Mapping

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import ApiError, job_as_owner
from poolkeeper.client import creation
from poolkeeper.client.job_view import JobView
from poolkeeper.client.session import Session
from poolkeeper.client.submission import Submission
from poolkeeper.controller.cluster import Body


class SecretEnv:
    """Creates a job together with the Secret that holds the values of its secret variables."""

    def __init__(self, session: Session, job_name: str, values: Mapping[str, str]) -> None:
        self._session = session
        self._values = values
        # The name is random, since an earlier job of this name may have left its Secret.
        self._name = f"{job_name}-env-{secrets.token_hex(3)}"
        self._collection = f"/api/v1/namespaces/{session.namespace}/secrets"

    @property
    def variables(self) -> list[Body]:
        """The entries for the job's `env` that refer to the Secret."""
        return [{"name": key, "valueFrom": {"secretKeyRef": {"name": self._name, "key": key}}} for key in self._values]

    async def create_with(self, submission: Submission) -> JobView:
        """Creates the Secret and then the job, since the operator reads the Secret at once.

        Nothing is left behind if the job is refused.
        """
        # The job needs an owner. Asking now means that a failure leaves no Secret.
        await self._session.user_name()
        request = self._session.connection.request
        path = f"{self._collection}/{self._name}"
        metadata = {"name": self._name, "labels": {names.TASK_ENV_LABEL: "true", names.SUBMITTED_LABEL: "true"}}
        await request("POST", self._collection, {"metadata": metadata, "stringData": dict(self._values)})
        try:
            job = await creation.create(self._session, submission)
        except Problem as problem:
            # If the API server gave no answer, the job may exist and need the Secret.
            if isinstance(problem, ApiError) or problem.cause.reason is not Reason.KUBERNETES_UNAVAILABLE:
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
