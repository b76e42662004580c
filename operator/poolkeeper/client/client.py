"""The public client: what a user can do with jobs and pools."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from datetime import date
from numbers import Integral
from typing import TYPE_CHECKING, Any

from poolkeeper.api import names
from poolkeeper.api.conditions import ConditionType, Problem, Reason
from poolkeeper.backends.kube_api import ApiError
from poolkeeper.backends.output import Chunk
from poolkeeper.client import copying, deletion, history, usage_reading, usage_sums
from poolkeeper.client.history import TryList
from poolkeeper.client.job_view import JobView
from poolkeeper.client.session import Session
from poolkeeper.client.sheet_file import SheetFile
from poolkeeper.client.usage_sums import UsageReport
from poolkeeper.kube.connection import Connection
from poolkeeper.kube.listing import list_objects
from poolkeeper.kube.login import KubeLogin
from poolkeeper.storage.transfer import CopyTotals

if TYPE_CHECKING:
    from poolkeeper.client.submission import Submission

log = logging.getLogger(__name__)
StrPath = str | os.PathLike[str]

_POLL_SECONDS = 0.25
_MAX_POLL_SECONDS = 2.0
_OPERATOR_TIMEOUT_SECONDS = 60.0
# A job is watched through an outage of the API server that lasts this long.
_MAX_OUTAGE_SECONDS = 300.0


class Client:
    """Submits, watches and changes the jobs of one namespace. Get one from `connect`.

    Every method raises `Problem`, whose text says what went wrong.
    """

    def __init__(self, access: Session) -> None:
        self.access = access
        self.namespace = access.namespace

    async def user_name(self) -> str:
        """The caller's Kubernetes user name, which is the owner of the jobs that this client creates."""
        return await self.access.user_name()

    async def job(self, name: str) -> JobView:
        return await self.access.job(name)

    async def jobs(self, selector: str | None = None, *, mine: bool = False) -> list[JobView]:
        """`selector` picks by label, as in kubectl. `mine` picks the jobs that the caller owns."""
        bodies = list_objects(self.access.connection, names.JOB_KIND, self.namespace, selector)
        jobs = [JobView(body) async for body in bodies]
        if not mine:
            return jobs
        user_name = await self.user_name()
        return [job for job in jobs if job.owner == user_name]

    async def pools(self) -> list[dict[str, Any]]:
        return [body async for body in list_objects(self.access.connection, names.POOL_KIND, self.namespace)]

    async def usage(
        self,
        *,
        since: str | date | None = None,
        by: str | Iterable[str] = "owner",
        all_namespaces: bool = False,
        run: str | None = None,
    ) -> UsageReport:
        """Sums core hours, cost and saving by any of owner, pool, run and month, as `poolkeeper usage` does."""
        first_day = date.min if since is None else usage_sums.as_first_day(since)
        keys = usage_sums.as_keys(by)
        if all_namespaces:
            keys = ("namespace", *keys)
            stored = await usage_reading.read_all_namespaces(self.access)
        else:
            stored = await usage_reading.read_namespace(self.access)
        rows = await asyncio.to_thread(usage_sums.sum_usage, stored.bodies, keys, first_day, run)
        return UsageReport(keys, rows, stored.gap)

    async def submit(
        self,
        name: str,
        spec: Mapping[str, Any],
        *,
        sheet: SheetFile | StrPath | None = None,
        files: Mapping[Any, bytes | StrPath] | Iterable[StrPath] | None = None,
        secret_env: Mapping[str, Any] | None = None,
        labels: Mapping[str, Any] | None = None,
    ) -> JobView:
        """Creates a job. `spec` is as in a manifest, or has the Python values and spellings that `python_values` takes.

        `sheet` and `files` become ConfigMaps, and `secret_env` becomes a Secret. All are deleted with the job.
        """
        from poolkeeper.client import outputs, python_values
        from poolkeeper.client.secret_env import SecretEnv
        from poolkeeper.client.submission import prepare

        stated = {field: value for field, value in python_values.as_spec(spec).items() if value is not None}
        spec = await outputs.resolved(self.access, stated)
        sheet_file = None
        if sheet is not None:
            sheet_file = await asyncio.to_thread(python_values.as_sheet, sheet)
        contents = None
        if files is not None:
            found = await asyncio.to_thread(python_values.as_files, files)
            if found.left_out:
                log.warning("left out of job %s, as hidden or ignored by git: %r", name, found.left_out)
            contents = found.files
        labels = python_values.as_texts_by_name("labels", labels or {})
        if not secret_env:
            return await self.create(prepare(name, spec, sheet_file, contents).with_labels(labels))
        secret = SecretEnv(self.access, name, python_values.as_texts_by_name("secret_env", secret_env))
        submission = prepare(name, {**spec, "env": [*spec.get("env", ()), *secret.variables]}, sheet_file, contents)
        return await secret.create_with(submission.with_labels(labels))

    async def may_create_secrets(self) -> bool:
        """Whether the user may create Secrets in the namespace, which `submit` does for `secret_env`."""
        review = {
            "spec": {"resourceAttributes": {"namespace": self.namespace, "verb": "create", "resource": "secrets"}}
        }
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return bool((await self.access.connection.request("POST", path, review))["status"]["allowed"])

    async def create(self, submission: "Submission") -> JobView:
        from poolkeeper.client import creation

        return await creation.create(self.access, submission)

    async def watch(self, name: str | JobView) -> AsyncIterator[JobView]:
        """Yields the job as it is, and after each change, until it has ended.

        Raises `Problem` if another job takes its name.
        """
        loop = asyncio.get_running_loop()
        if isinstance(name, JobView):
            job = await self.access.job_again(name)
        else:
            job = await self.job(name)
        started_at = last_read_at = loop.time()
        yield job
        while not job.has_ended:
            await asyncio.sleep(min(_POLL_SECONDS + (loop.time() - started_at) / 60, _MAX_POLL_SECONDS))
            try:
                latest = await self.access.job_again(job)
                last_read_at = loop.time()
            except Problem as problem:
                if not _is_transient(problem) or loop.time() - last_read_at > _MAX_OUTAGE_SECONDS:
                    raise
            else:
                if latest.body["metadata"]["resourceVersion"] != job.body["metadata"]["resourceVersion"]:
                    job = latest
                    yield job

    async def cancel(self, name: str, indexes: str | int | Iterable[int] | None = None) -> JobView:
        """Cancels the job, or with `indexes` just those tasks. Returns at once, before the tasks have ended."""
        from poolkeeper.client import cancelling, python_values

        if indexes is None:
            return await self.edit(name, {"cancel": True})
        return await cancelling.cancel_tasks(self.access, await self.job(name), python_values.as_indexes(indexes))

    async def delete(self, name: str) -> None:
        await deletion.delete(self.access, await self.job(name))

    async def tries(self, name: str) -> TryList:
        return await history.all_tries(self.access, await self.job(name))

    async def output(
        self, name: str, task: int, *, attempt: int | None = None, rerun: int | None = None, follow: bool = False
    ) -> AsyncIterator[Chunk]:
        """Yields the output of the task's latest try, unless `attempt` or `rerun` picks another try."""
        # The backends take a while to import, and most commands need none.
        from poolkeeper.client.output import JobOutput, chunks_without_peak_line

        job = await self.job(name)
        if not isinstance(task, Integral):
            raise Problem(Reason.NO_SUCH_TASK, f"a task is named by its index, an int, unlike {task!r}")
        task = int(task)
        if task < 0 or 0 < job.status.total <= task:
            raise Problem(Reason.NO_SUCH_TASK, f"job {job.name} has tasks 0 to {job.status.total - 1}")
        output = JobOutput(self.access, job)
        try:
            if follow and rerun in (None, job.rerun):
                chunks = output.follow(task, attempt)
            elif found := await output.find(task, attempt, rerun):
                chunks = chunks_without_peak_line(found)
            else:
                advice = f"see poolkeeper status {job.name}"
                raise Problem(Reason.INPUT_NOT_FOUND, f"that try of task {task} has not started; {advice}")
            async for chunk in chunks:
                yield chunk
        finally:
            await output.close()

    async def copy(self, source: StrPath, target: StrPath, totals: CopyTotals | None = None) -> CopyTotals:
        """Copies as `poolkeeper cp` does. Pass `totals` to watch them grow, or to see how far a failed copy got."""
        from poolkeeper.client.pool_storage import open_pool_storage

        # A `Path` is always local, even with a colon in its name.
        paths = (os.path.join(".", path) if isinstance(path, os.PathLike) else str(path) for path in (source, target))
        request = copying.CopyRequest.of(*paths)
        totals = totals or CopyTotals()
        async with open_pool_storage(self.access, request.pool, totals.fail, request) as storage:
            await copying.copy(request, storage, totals)
        return totals

    async def edit(self, name: str | JobView, spec: Mapping[str, Any]) -> JobView:
        """Merges `spec` into the job's spec."""
        from poolkeeper.client import outputs, python_values, submission

        job = name if isinstance(name, JobView) else await self.job(name)
        spec = python_values.as_spec(spec)
        if spec.get("outputs"):
            spec["outputs"] = (await outputs.resolved(self.access, job.spec | spec))["outputs"]
        if "rerun" in spec:
            # A rerun drops results, so its changes get all the checks of a new job.
            submission.spec_after(job, spec)
        # With the uid, the patch fails if another job has taken the name.
        patch = {"metadata": {"uid": job.uid}, "spec": spec}
        return await self.access.patch_job(job.name, patch)

    async def rerun(
        self,
        name: str,
        *,
        reload: bool = False,
        indexes: str | int | Iterable[int] | None = None,
        all_tasks: bool = False,
        fresh: bool = False,
        no_downstream: bool = False,
        changes: Mapping[str, Any] | None = None,
    ) -> JobView:
        """Returns the job once the operator has begun the rerun. `changes` are merged into its spec."""
        from poolkeeper.client import python_values

        indexes = None if indexes is None else python_values.as_indexes(indexes)
        changes = python_values.as_spec(changes or {})
        job = await self.job(name)
        require_rerunnable(job, reload, indexes, all_tasks, changes.get("outputs"))
        all_tasks |= _has_new_outputs(job, changes.get("outputs"))
        number = max(job.spec.get("rerun", 0), job.rerun) + 1
        # None removes what an earlier rerun had set.
        flags = {"reload": reload, "indexes": indexes, "all": all_tasks, "fresh": fresh, "noDownstream": no_downstream}
        options = {"rerun": number} | {flag: value or None for flag, value in flags.items()}
        rerun_fields = {"rerun": number, "rerunOptions": options if any(flags.values()) else None}
        job = await self.edit(job, {**changes, **rerun_fields, "cancel": None, "cancelIndexes": None})
        job = await self.wait_until_observed(job)
        if refused := job.condition(ConditionType.RERUN_REFUSED):
            raise Problem(Reason(refused.reason), f"nothing was rerun: {refused.message}")
        return job

    async def wait_until_observed(self, job: JobView) -> JobView:
        try:
            async with asyncio.timeout(_OPERATOR_TIMEOUT_SECONDS):
                while not job.is_current:
                    await asyncio.sleep(_POLL_SECONDS)
                    job = await self.access.job_again(job)
        except TimeoutError:
            message = f"job {job.name} was changed, but no operator has taken that up yet; is one running?"
            raise Problem(Reason.KUBERNETES_UNAVAILABLE, message) from None
        return job


def _is_transient(problem: Problem) -> bool:
    if isinstance(problem, ApiError):
        return problem.status >= 429
    return problem.cause.reason is Reason.KUBERNETES_UNAVAILABLE


def _has_new_outputs(job: JobView, outputs: str | None) -> bool:
    return bool(outputs) and outputs != job.spec.get("outputs")


def require_rerunnable(job: JobView, reload: bool, indexes: str | None, all_tasks: bool, outputs: str | None) -> None:
    has_new_outputs = _has_new_outputs(job, outputs)
    if indexes and all_tasks:
        raise Problem(Reason.INVALID_SPEC, "choose tasks by their indexes or take all, not both")
    if indexes and has_new_outputs:
        advice = "to try a few tasks in another folder, submit a job of their own"
        raise Problem(Reason.INVALID_SPEC, f"with other outputs every task runs, so none can be chosen; {advice}")
    if not job.has_ended:
        cancel = f"end it with: poolkeeper cancel {job.name}"
        advice = f"see what it waits for with poolkeeper status {job.name}, or {cancel}"
        if job.status.running:
            advice = f"change its resources, retries or time limit with poolkeeper set, or {cancel}"
        raise Problem(Reason.INVALID_SPEC, f"job {job.name} has not ended; {advice}")
    if reload and not job.spec.keys() & {"itemsFrom", "files"}:
        advice = "to add some, submit it again with --replace"
        raise Problem(Reason.INVALID_SPEC, f"job {job.name} has no sheet and no files to reload; {advice}")
    if job.status.phase == "Succeeded" and not (reload or indexes or all_tasks or has_new_outputs):
        advice = "choose tasks with --indexes or --all, or take new rows with --reload"
        raise Problem(Reason.INVALID_SPEC, f"every task of job {job.name} succeeded; {advice}")


@contextlib.asynccontextmanager
async def connect(
    namespace: str | None = None, context: str | None = None, kubeconfig: str | None = None
) -> AsyncIterator[Client]:
    """Opens a `Client`. The arguments mean what kubectl's flags do. With no other cluster, it uses that of `up`."""
    login = KubeLogin.for_user(context, kubeconfig)
    async with contextlib.aclosing(await Connection.open(login)) as connection:
        yield Client(Session(connection, login, namespace or login.default_namespace()))
