"""The connection that every client call goes through."""

import asyncio
import contextlib
import re
import shlex
import shutil
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import FORBIDDEN, ApiError, explaining_forbidden_read
from poolkeeper.client.job_view import JobView
from poolkeeper.controller.cluster import Body
from poolkeeper.kube.cluster import KubeCluster, collection_path
from poolkeeper.kube.connection import Connection
from poolkeeper.kube.login import KubeLogin

if TYPE_CHECKING:
    from poolkeeper.settings import Settings

_OPERATOR_LABEL = "app.kubernetes.io/name=poolkeeper"
_CHUNK_BYTES = 2**18
_REVIEW_PATH = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


# The kind that kubectl prints before a name, as in arrayjob.poolkeeper.dev/align.
_KIND_PREFIX = re.compile(r"(ajob|arrayjob|epool|elasticpool)s?(\.poolkeeper\.dev)?", re.IGNORECASE)


class Session:
    """A connection to the API server with the user's own credentials, bound to one namespace."""

    def __init__(self, connection: Connection, login: KubeLogin, namespace: str) -> None:
        self.connection = connection
        self.login = login
        self.namespace = namespace
        self.cluster = KubeCluster(connection)
        self._user_name: str | None = None
        self._review_lock = asyncio.Lock()

    def cloud_settings(self) -> "Settings":
        """The settings for this process's own calls to a cloud. Under `poolkeeper up` it has the operator's login."""
        from poolkeeper.settings import Settings

        return Settings(own_login=True) if self.login.home else Settings()

    async def user_name(self) -> str:
        """The name by which the API server knows the caller. It is asked once, even by concurrent submits."""
        async with self._review_lock:
            if self._user_name is None:
                self._user_name = await self._ask_user_name()
            return self._user_name

    async def _ask_user_name(self) -> str:
        failure = "can't learn your user name, which jobs have as their owner"
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        try:
            answer = await self.connection.request("POST", _REVIEW_PATH, review)
        except Problem as problem:
            if isinstance(problem, ApiError) and problem.status == FORBIDDEN:
                advice = "you need to be signed in, with the RBAC verb create on selfsubjectreviews"
                raise Problem(Reason.INVALID_CREDENTIALS, f"{failure}; {advice}") from None
            raise Problem(problem.cause.reason, f"{failure}: {problem}") from None
        name: str = answer.get("status", {}).get("userInfo", {}).get("username", "")
        if not name:
            raise Problem(Reason.INVALID_CREDENTIALS, f"{failure}: the API server gave none; try kubectl auth whoami")
        return name

    async def read(self, kind: str, name: str) -> Body:
        prefix, _, name = str(name).rpartition("/")
        if prefix and not _KIND_PREFIX.fullmatch(prefix):
            raise Problem(
                Reason.INVALID_SPEC,
                f"{prefix}/{name} is not a valid name; give the namespace separately, with -n or namespace=",
            )
        with explaining_forbidden_read(f"{kind} {name}", names.PLURALS[kind], self.namespace):
            body = await self.cluster.read(kind, self.namespace, name) if name else None
        if body is None:
            raise Problem(Reason.INPUT_NOT_FOUND, f"there is no {kind} {name} in namespace {self.namespace}")
        return body

    async def job(self, name: str) -> JobView:
        return JobView(await self.read(names.JOB_KIND, name))

    async def job_again(self, job: JobView) -> JobView:
        """Reads the job again. Raises `Problem` if another job has taken its name."""
        latest = await self.job(job.name)
        if latest.uid != job.uid:
            raise Problem(Reason.INPUT_NOT_FOUND, f"job {job.name} was deleted, and another job has its name now")
        return latest

    async def patch_job(self, name: str, patch: Body) -> JobView:
        path = f"{collection_path(names.JOB_KIND, self.namespace)}/{name}"
        # Without strict validation, the API server silently drops a field that it doesn't know.
        strict = {"fieldValidation": "Strict"}
        merge = "application/merge-patch+json"
        return JobView(await self.connection.request("PATCH", path, patch, query=strict, content_type=merge))

    async def operator_deployment(self) -> tuple[str, str]:
        """The namespace and name of the operator's Deployment, or the defaults if the user may not list those."""
        with contextlib.suppress(Problem):
            query = {"labelSelector": _OPERATOR_LABEL}
            for item in (await self.connection.request("GET", "/apis/apps/v1/deployments", query=query))["items"]:
                return item["metadata"]["namespace"], item["metadata"]["name"]
        return "poolkeeper", "poolkeeper"

    async def run_at_operator(self, command: Sequence[str]) -> AsyncIterator[bytes]:
        """Runs a command in the operator's pod with kubectl exec, and yields its standard output."""
        namespace, deployment = await self.operator_deployment()
        target = ["-n", namespace, f"deploy/{deployment}"]
        kubectl = ["kubectl", *self.login.kubectl_flags, "exec", *target, "--", *command]
        where = "the output is on the operator's host"
        if not shutil.which("kubectl"):
            raise Problem(Reason.INPUT_NOT_FOUND, f"{where}; install kubectl to read it with: {shlex.join(kubectl)}")
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *kubectl, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe
        )
        assert process.stdout
        try:
            while content := await process.stdout.read(_CHUNK_BYTES):
                yield content
            _, errors = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode:
            raise Problem(Reason.INPUT_NOT_FOUND, f"{where}, and kubectl exec failed: {errors.decode().strip()}")
