"""Walks from a pool's login to one small task whose result it reads back, for `poolkeeper pool check`."""

import asyncio
import contextlib
import json
import secrets
import signal
from collections.abc import AsyncIterator, Iterator

import click

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, Condition, ConditionType, Problem, Reason
from poolkeeper.api.job import JobSpec
from poolkeeper.api.storage import OWN_FOLDER
from poolkeeper.api.units import format_duration
from poolkeeper.backends.azure.uploads import logs_folder as azure_logs_folder
from poolkeeper.backends.google.mounts import logs_folder as google_logs_folder
from poolkeeper.backends.provider import Context
from poolkeeper.backends.registry import PROVIDERS
from poolkeeper.cli import estimate, pool_advice
from poolkeeper.cli.job_report import format_cost
from poolkeeper.cli.pool_advice import Caller, Step
from poolkeeper.cli.text import printable
from poolkeeper.client import Client, JobView, deletion
from poolkeeper.client.pool_storage import open_pool_storage
from poolkeeper.client.pools import pool_of, secret_reader
from poolkeeper.controller.job_status import ORDINARY_WAITS
from poolkeeper.jobs import cost
from poolkeeper.jobs.cost import NodeTime
from poolkeeper.jobs.pool import Pool
from poolkeeper.storage.store import Store

_DEFAULT_TIMEOUT = 20 * 60.0
_SECONDS_FOR_OPERATOR = 90.0
_POLL_SECONDS = 0.5
_TASK_SECONDS = 30.0
# If this command is killed, the operator still deletes the job this long after its end.
_JOB_TTL = 3600
_LOGIN_FAULTS = (Reason.INVALID_CREDENTIALS, Reason.IDENTITY_NOT_ALLOWED, Reason.SECRET_NOT_FOUND)
_POOL_FAULTS: dict[str, Step] = {
    ConditionType.QUOTA_BLOCKED: "Quota",
    ConditionType.CAPACITY_SHORT: "Quota",
    ConditionType.NODES_UNHEALTHY: "Task",
}
_REASONS = {str(reason): reason for reason in Reason}
# The task proves that it can read what this machine wrote, and that this machine can read what it wrote.
_SCRIPT = 'echo "$1" && cp "$TASK_STORAGE/$2.sent" "$TASK_STORAGE/$2.result"'
_SCRIPT_WITHOUT_STORAGE = 'echo "$1"'


class _StepFailed(Exception):
    def __init__(self, step: Step, cause: Cause) -> None:
        self.step = step
        self.cause = cause


@contextlib.contextmanager
def _as_step(step: Step) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        raise _StepFailed(step, problem.cause) from None


def _cause_of(condition: Condition) -> Cause:
    return Cause(_REASONS.get(condition.reason, Reason.INTERNAL_ERROR), condition.message or condition.reason)


def _say(step: Step, text: str) -> None:
    click.echo(printable(f"{step + ':':<10}{text}"))


class PoolCheck:
    """One run of `poolkeeper pool check`."""

    def __init__(self, client: Client, pool_name: str) -> None:
        self._client = client
        self._pool_name = pool_name
        self._token = secrets.token_hex(4)
        self._job_name = f"pool-check-{self._token}"
        self._files = f"{OWN_FOLDER}/{self._job_name}"
        self._job: JobView | None = None
        self._has_faults = False
        self._awaits_operators_prices = False

    async def run(self, timeout: float | None) -> int:
        """Returns the exit status."""
        # These cancel the check as Ctrl-C does, so that it cleans up.
        task = asyncio.current_task()
        assert task
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await self._read_pool()
        try:
            await self._walk(timeout or _DEFAULT_TIMEOUT)
        except _StepFailed as failure:
            await self._report(failure)
        except asyncio.CancelledError:
            raise click.Abort from None
        click.echo(f"Pool {self._pool_name} {'needs mending' if self._has_faults else 'works'}")
        return 1 if self._has_faults else 0

    async def _walk(self, timeout: float) -> None:
        pool = await self._ready_pool()
        if pool.traits.boots and pool.spec.prices is None:
            await self._look_up_prices(pool)
        click.echo(self._cost_in_advance(pool))
        await self._check_prices(pool)
        async with self._open_storage(pool) as store:
            try:
                if store:
                    with _as_step("Storage"):
                        await store.write(f"{self._files}.sent", self._token.encode())
                    _say("Storage", f"this machine can write to {store.url('')}")
                job = await self._run_task(pool, timeout)
                if store:
                    await self._read_result(store)
                await self._read_logs(job)
            except _StepFailed as failure:
                await self._report(failure)
            finally:
                await self._clean_up(pool, store)

    async def _read_pool(self) -> Pool:
        body = await self._client.access.read(names.POOL_KIND, self._pool_name)
        self._generation = body["metadata"]["generation"]
        return pool_of(body)

    async def _ready_pool(self) -> Pool:
        """Waits until the operator has looked at the pool, and has its prices or knows why not."""
        pool = await self._read_pool()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_FOR_OPERATOR):
                while not (self._is_ready(pool) and _prices_are_settled(pool)):
                    await asyncio.sleep(_POLL_SECONDS)
                    pool = await self._read_pool()
        if not self._is_ready(pool):
            raise _StepFailed("Pool", Cause(Reason.POOL_NOT_READY, "no operator has taken it up; is one running?"))
        return pool

    async def _look_up_prices(self, pool: Pool) -> None:
        """The user may have mended the look-up since the operator last tried, which it does every few minutes."""
        source = PROVIDERS[pool.spec.backend].price_source
        assert source
        session = self._client.access
        with contextlib.suppress(Problem):
            prices = await source.look_up(pool, secret_reader(session), Context(session.cloud_settings()))
            pool.spec = pool.spec.with_list_prices(*prices)
            self._awaits_operators_prices = True

    def _is_ready(self, pool: Pool) -> bool:
        """False while that is not known. Raises if the pool is known not to be ready."""
        ready = next((found for found in pool.status.conditions if found.type == ConditionType.READY), None)
        if ready is None or pool.status.observed_generation != self._generation:
            return False
        if ready.status != "True":
            cause = _cause_of(ready)
            raise _StepFailed(_step_of(cause, "Pool"), cause)
        return True

    def _spec(self, pool: Pool) -> dict[str, object]:
        script = _SCRIPT if pool.has_storage else _SCRIPT_WITHOUT_STORAGE
        spec: dict[str, object] = {
            "pool": pool.name,
            "count": 1,
            "command": ["sh", "-c", script, "sh", self._token, self._files],
            "resources": {"cpu": min(1, pool.node.cores)},
            "taskTimeout": "5m",
            "expectedTaskDuration": f"{_TASK_SECONDS:g}s",
            "ttlSecondsAfterFinished": _JOB_TTL,
        }
        if pool.spec.kubernetes:
            spec["image"] = pool.status.copy_image
        return spec

    def _cost_in_advance(self, pool: Pool) -> str:
        if not pool.traits.boots:
            return "This check runs one small task, and rents nothing."
        found = estimate.estimate(pool, JobSpec.model_validate(self._spec(pool)), 1, _TASK_SECONDS)
        rent = f"This check rents one node for about {format_duration(60 * round(found.node_seconds / 60))}"
        if pool.spec.prices is None:
            return f"{rent}, at a price that is not known."
        amount = cost.cost_of(pool.spec, NodeTime.of(found.node_seconds, pool.spec.on_spot))
        return f"{rent}, which costs about {format_cost(amount)}."

    async def _check_prices(self, pool: Pool) -> None:
        if not pool.traits.boots:
            return
        if prices := pool.spec.prices:
            hourly = f"{prices.spot:g} an hour on spot, and {prices.dedicated:g} dedicated"
            source = f"in US dollars, for {pool.status.prices.machine}" if pool.status.prices else "as the pool states"
            if self._awaits_operators_prices:
                source = "in US dollars. The operator has yet to look them up again"
            _say("Prices", f"{hourly}, {source}")
        else:
            cause = _why_no_prices(pool) or "the look-up has not answered"
            await self._report(_StepFailed("Prices", Cause(Reason.PRICES_UNAVAILABLE, cause)))

    @contextlib.asynccontextmanager
    async def _open_storage(self, pool: Pool) -> AsyncIterator[Store | None]:
        if not pool.has_storage:
            _say("Storage", f"none, so jobs can't keep results; see poolkeeper pool set {pool.name} --storage")
            yield None
            return
        async with contextlib.AsyncExitStack() as stack:
            with _as_step("Storage"):
                opening = open_pool_storage(self._client.access, pool.name, lambda _: None)
                store = await stack.enter_async_context(opening)
            yield store

    async def _run_task(self, pool: Pool, timeout: float) -> JobView:
        with _as_step("Task"):
            job = await self._client.submit(self._job_name, self._spec(pool))
            self._job = job
            if pool.traits.boots:
                click.echo("Waiting for a node, which takes some minutes", err=True)
            try:
                async with asyncio.timeout(timeout):
                    while not job.has_ended:
                        await asyncio.sleep(_POLL_SECONDS)
                        job = await self._client.access.job_again(job)
                        await self._require_progress(job)
            except TimeoutError:
                waits = "; ".join(found.message for found in job.status.conditions if found.message)
                message = f"it has not ended in {format_duration(timeout)}: {waits}"
                raise Problem(Reason.POOL_BOOTING, message) from None
        if pool.traits.boots:
            _say("Login", "the cloud takes the pool's credentials")
        if failed := job.condition(ConditionType.FAILED):
            raise _why_task_failed(job, _cause_of(failed))
        if pool.traits.boots:
            _say("Quota", "there is room for at least one node")
        _say("Task", "it ran, and succeeded")
        return job

    async def _require_progress(self, job: JobView) -> None:
        """Raises for whatever the job would wait for in vain."""
        if job.has_ended or job.status.running:
            return
        pool = await self._read_pool()
        self._is_ready(pool)
        for condition in pool.status.conditions:
            if condition.type in _POOL_FAULTS and condition.status == "True" and not pool.status.supply:
                raise _StepFailed(_POOL_FAULTS[condition.type], _cause_of(condition))
        passing = (*ORDINARY_WAITS, Reason.POOL_NOT_READY, Reason.POOL_UPDATE_PENDING, Reason.WAITING_FOR_QUOTA)
        for condition in job.status.conditions:
            is_trouble = (condition.status == "True") != (condition.type == ConditionType.ADMITTED)
            if is_trouble and condition.reason not in passing:
                cause = _cause_of(condition)
                raise _StepFailed(_step_of(cause, "Task"), cause)

    async def _read_result(self, store: Store) -> None:
        with _as_step("Result"):
            entry = await store.entry(f"{self._files}.result")
            if entry is None or (await store.read_whole(entry))[1] != self._token.encode():
                raise Problem(Reason.STORAGE_MISSING, f"what the task wrote has not reached {store.url('')}")
        _say("Result", "the task read a file from this machine, and this machine read the task's")

    async def _read_logs(self, job: JobView) -> None:
        """A cloud's logs can lag."""
        with _as_step("Logs"):
            try:
                async with asyncio.timeout(_SECONDS_FOR_OPERATOR):
                    while self._token.encode() not in await self._output_of(job):
                        await asyncio.sleep(10 * _POLL_SECONDS)
            except TimeoutError:
                raise Problem(Reason.INPUT_NOT_FOUND, "the task's output has not arrived") from None
        _say("Logs", "the task's output can be read")

    async def _output_of(self, job: JobView) -> bytes:
        return b"".join([chunk.content async for chunk in self._client.output(job.name, 0)])

    async def _clean_up(self, pool: Pool, store: Store | None) -> None:
        job = self._job
        if job is None:
            with contextlib.suppress(Problem):
                if store:
                    await store.remove(f"{self._files}.sent")
            return
        with _as_step("Clean-up"):
            await deletion.delete(self._client.access, job)
            await deletion.wait_until_gone(self._client.access, job)
            if store:
                await self._remove_files(store, job)
        nodes = f". An idle node goes after {format_duration(pool.spec.scale_down_after)}" if pool.spec.azure else ""
        _say("Clean-up", f"the job and its files are deleted{nodes}")

    async def _remove_files(self, store: Store, job: JobView) -> None:
        paths = [f"{self._files}.sent", f"{self._files}.result"]
        for folder in (azure_logs_folder(self._client.namespace, job.name, job.uid), google_logs_folder(job.uid)):
            paths += [entry.path async for entry in store.list(folder)]
        for path in paths:
            await store.remove(path)

    async def _report(self, failure: _StepFailed) -> None:
        self._has_faults = True
        _say(failure.step, f"FAILED: {failure.cause.message}")
        pool = await self._read_pool()
        if commands := pool_advice.advice(failure.step, failure.cause, pool, await self._caller(pool)):
            click.echo("\n    ".join(["  To mend it:", *map(printable, commands)]))

    async def _caller(self, pool: Pool) -> Caller:
        cloud = pool.spec.azure or pool.spec.google
        if cloud and cloud.credentials_secret:
            with contextlib.suppress(Problem, ValueError, KeyError, TypeError):
                secret = await secret_reader(self._client.access)(cloud.credentials_secret)
                if pool.spec.google:
                    return Caller(str(json.loads(secret["key.json"])["client_email"]))
                return Caller(secret.get("clientId", ""), has_shared_key="accountKey" in secret)
        return Caller()


def _step_of(cause: Cause, otherwise: Step) -> Step:
    if "storage" in cause.message.lower():
        return "Storage"
    if cause.reason in _LOGIN_FAULTS:
        return "Login"
    return "Quota" if cause.reason is Reason.QUOTA_EXCEEDED else otherwise


def _why_task_failed(job: JobView, cause: Cause) -> _StepFailed:
    if not job.status.recent_failures:
        return _StepFailed(_step_of(cause, "Task"), cause)
    failure = job.status.recent_failures[-1]
    message = ": ".join(filter(None, (failure.message, failure.output)))
    if cause.reason is Reason.STORAGE_MISSING or "cp:" in message:
        return _StepFailed("Result", Cause(Reason.STORAGE_MISSING, f"the task can't use the storage: {message}"))
    return _StepFailed("Task", cause._replace(message=message))


def _why_no_prices(pool: Pool) -> str | None:
    notices = pool.status.notices or ()
    return next((notice.message for notice in notices if notice.reason == Reason.PRICES_UNAVAILABLE), None)


def _prices_are_settled(pool: Pool) -> bool:
    return not pool.traits.boots or pool.spec.prices is not None or _why_no_prices(pool) is not None
