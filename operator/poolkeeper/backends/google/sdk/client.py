"""One pool's calls through the SDK, with rate limits, timeouts, metrics, and errors that a user can be shown."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from google.api_core import exceptions
from google.cloud import batch_v1
from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.conditions import Problem, Reason, timestamp
from poolkeeper.api.units import Resources
from poolkeeper.backends.accounts import measured
from poolkeeper.backends.google.connection import GoogleLogin
from poolkeeper.backends.google.names import JOB_UID_KEY, Label, label_value
from poolkeeper.backends.google.order import WaveRequest
from poolkeeper.backends.google.sdk import billing, events, job_body, log_entries, sent_waves
from poolkeeper.backends.google.sdk.compute import Compute
from poolkeeper.backends.google.sdk.events import Message
from poolkeeper.backends.google.sdk.project import Project, load_credentials
from poolkeeper.backends.google.skus import Sku
from poolkeeper.backends.google.states import (
    BatchJob,
    BatchTaskState,
    LogPage,
    LogQuery,
    QuotaReading,
    SentWave,
    TaskHistory,
    TaskPage,
)
from poolkeeper.backends.provider import Context
from poolkeeper.jobs.pool import Pool

# Google has refused a second page unless every request names the same size.
_PAGE_SIZE = 500
_CALL_ATTEMPTS = 3
_TRANSIENT_ERRORS = (
    exceptions.ServerError,
    exceptions.TooManyRequests,
    exceptions.Aborted,
    exceptions.Cancelled,
    TimeoutError,
)


async def connect(pool: Pool, secret: dict[str, str] | None, context: Context) -> "SdkClient":
    login = GoogleLogin.of(pool, secret)
    credentials = await load_credentials(secret, context.settings)
    user = object()
    project = await context.accounts.use(
        user,
        (Project, login),
        lambda: Project(login.project, login.region, credentials, context.settings, context.pace),
    )
    return SdkClient(project, pool, lambda: context.accounts.leave(user))


class SdkClient:
    """The `GoogleClient` for the real service. Each pool has its own, on a `Project` connection that pools share."""

    def __init__(self, project: Project, pool: Pool, leave: Callable[[], Awaitable[None]]) -> None:
        self._project = project
        self._pool = pool
        self._leave = leave
        self._compute = Compute(project, pool)
        self._timeout = project.pace.call_timeout

    async def _call(self, name: str, request: Any, *, unless: tuple[type[Exception], ...] = ()) -> Any:
        """Call the SDK's method `name`, and return None if it raises one of `unless`.

        Transient errors are retried, which is safe for every call here.
        """
        limiter = self._project.reads if name.startswith(("get", "list")) else self._project.mutations
        with measured(self._pool, name):
            for attempts_left in reversed(range(_CALL_ATTEMPTS)):
                await limiter.acquire()
                try:
                    return await getattr(self._project.client, name)(request, retry=None, timeout=self._timeout)
                except unless:
                    return None
                except exceptions.GoogleAPICallError as error:
                    hung = isinstance(error, exceptions.DeadlineExceeded)
                    if hung or not attempts_left or not isinstance(error, _TRANSIENT_ERRORS):
                        raise _problem(name, error) from None
                await asyncio.sleep(self._project.pace.poll / 10 * (_CALL_ATTEMPTS - attempts_left))
        raise AssertionError("the last try returns or raises")

    def _name(self, job_id: str) -> str:
        return f"{self._project.parent}/jobs/{job_id}"

    def check_order(self, order: WaveRequest) -> None:
        job_body.build(order)

    async def create_job(self, order: WaveRequest) -> BatchJob:
        job = job_body.build(order)
        request_id = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{self._name(order.id)}/{order.digest}"))
        request = batch_v1.CreateJobRequest(
            parent=self._project.parent, job_id=order.id, job=job, request_id=request_id
        )
        if created := await self._call("create_job", request, unless=(exceptions.AlreadyExists,)):
            return sent_waves.batch_job(batch_v1.Job.pb(created))
        if existing := await self.get_job(order.id):
            return existing
        raise Problem(
            Reason.CLOUD_UNAVAILABLE,
            f"Google says that Batch job {order.id} exists, but can't find it yet; the operator keeps trying",
        )

    async def get_job(self, job_id: str) -> BatchJob | None:
        job = await self._call("get_job", {"name": self._name(job_id)}, unless=(exceptions.NotFound,))
        return None if job is None else sent_waves.batch_job(batch_v1.Job.pb(job))

    async def cancel_job(self, job_id: str) -> None:
        too_late = (exceptions.NotFound, exceptions.FailedPrecondition, exceptions.InvalidArgument)
        await self._call("cancel_job", {"name": self._name(job_id)}, unless=too_late)

    async def _page(self, name: str, request: dict[str, str], token: str, response: Any) -> Message:
        paging = {"page_size": _PAGE_SIZE, "page_token": token}
        pager = await self._call(name, request | paging, unless=(exceptions.NotFound,))
        if pager is None:
            return response.pb(response())
        return response.pb(await anext(pager.pages))

    async def _jobs(self, label: Label, since: float) -> AsyncIterator[Message]:
        wanted = f'labels."{label.key}" = "{label.value}" AND create_time >= "{timestamp(since)}"'
        request = {"parent": self._project.parent, "filter": wanted}
        token = ""
        while True:
            page = await self._page("list_jobs", request, token, batch_v1.ListJobsResponse)
            for job in page.jobs:
                yield job
            token = page.next_page_token
            if not token:
                return

    async def list_jobs(self, label: Label, since: float) -> dict[str, BatchJob]:
        return {_last_part(job.name): sent_waves.batch_job(job) async for job in self._jobs(label, since)}

    async def list_waves(self, job_uid: str) -> list[SentWave]:
        jobs = self._jobs(Label(JOB_UID_KEY, label_value(job_uid)), 0)
        return [wave async for job in jobs if (wave := sent_waves.sent_wave(job))]

    async def list_tasks(self, job_id: str, state: BatchTaskState, known: AbstractBitMap, token: str) -> TaskPage:
        state_filter = f"State={state}" if state else state
        request = {"parent": f"{self._name(job_id)}/taskGroups/group0", "filter": state_filter}
        page = await self._page("list_tasks", request, token, batch_v1.ListTasksResponse)
        tasks = {int(_last_part(task.name)): task for task in page.tasks}
        positions = BitMap(tasks)
        histories = {position: events.task_history(tasks[position]) for position in positions - known}
        return TaskPage(positions, histories, page.next_page_token)

    async def get_task(self, job_id: str, position: int) -> TaskHistory | None:
        name = f"{self._name(job_id)}/taskGroups/group0/tasks/{position}"
        task = await self._call("get_task", {"name": name}, unless=(exceptions.NotFound,))
        return None if task is None else events.task_history(batch_v1.Task.pb(task))

    async def list_log_entries(self, query: LogQuery, token: str) -> LogPage:
        with measured(self._pool, "list_log_entries"):
            return await log_entries.list_page(self._project, query, token)

    async def read_quotas(self) -> dict[str, QuotaReading]:
        return await self._compute.read_quotas()

    async def read_machine(self, machine_type: str) -> Resources:
        return await self._compute.machine(machine_type)

    async def list_skus(self) -> list[Sku]:
        return await billing.list_skus(self._project)

    async def close(self) -> None:
        await self._leave()


def _last_part(name: str) -> str:
    return name[name.rfind("/") + 1 :]


def _problem(name: str, error: exceptions.GoogleAPICallError) -> Problem:
    if isinstance(error, exceptions.Unauthorized | exceptions.Forbidden):
        return Problem(
            Reason.INVALID_CREDENTIALS, f"Google refused {name}: {error.message}; check the key and its roles"
        )
    if isinstance(error, _TRANSIENT_ERRORS):
        return Problem(Reason.CLOUD_UNAVAILABLE, f"the Google Batch call {name} failed ({type(error).__name__})")
    return Problem(Reason.CLOUD_REJECTED, f"the Google Batch call {name} failed: {error.message}")
