"""`AzureClient` over the real SDK."""

import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence

from azure.batch import models
from azure.core import MatchConditions

from poolkeeper.api.azure import AzureSpec
from poolkeeper.api.pool_status import PoolNodes
from poolkeeper.backends.accounts import run_concurrently
from poolkeeper.backends.azure import ids, pool_state
from poolkeeper.backends.azure.client import (
    AccountPools,
    Amount,
    AzureApiError,
    AzureClient,
    JobSummary,
    Login,
    TaskCounts,
)
from poolkeeper.backends.azure.sdk import identity
from poolkeeper.backends.azure.sdk.connection import BatchConnection, SdkCalls
from poolkeeper.backends.azure.task_state import Block, TaskState
from poolkeeper.backends.azure.wire import Json, metadata
from poolkeeper.backends.provider import Context

_NODE_COUNTS_PAGE = 10
_JOB_FIELDS = ["id", "state", "priority", "poolInfo", "usesTaskDependencies", "metadata"]
_TASK_FIELDS = ["id", "state", "executionInfo", "nodeInfo"]
_NODE_FIELDS = ["id", "state", "isDedicated", "errors", "startTaskInfo"]
_LIVE_JOB_STATES = ("active", "disabling", "disabled", "enabling", "terminating", "deleting")
_GONE_OR_BUSY = (404, 409)


@contextlib.asynccontextmanager
async def connect(login: Login, context: Context) -> AsyncIterator[AzureClient]:
    def create() -> BatchConnection:
        return BatchConnection(login.azure.host, login.secret, context.settings, context.pace)

    user = object()
    connection = await context.accounts.use(user, (BatchConnection, login.key), create)
    try:
        yield AzureSdkClient(SdkCalls(connection, login))
    finally:
        await context.accounts.leave(user)


def _in_states(states: Sequence[str]) -> str:
    return " or ".join(f"state eq '{state}'" for state in states)


def _summary(job: Json) -> JobSummary:
    return JobSummary(
        id=job["id"],
        pool_id=job.get("poolInfo", {}).get("poolId", "").lower(),
        state=job["state"].lower(),
        priority=job.get("priority", 0),
        has_dependencies=bool(job.get("usesTaskDependencies")),
        metadata=metadata(job),
    )


class AzureSdkClient:
    """Implements `AzureClient`, which documents the calls, with the azure-batch SDK."""

    def __init__(self, calls: SdkCalls) -> None:
        self._calls = calls
        self._sdk = calls.connection.client

    async def snapshot(self) -> AccountPools:
        pools: list[Json] = await self._calls.list("list_pools", self._sdk.list_pools(), dict)
        return AccountPools({pool["id"].lower(): pool for pool in pools}, await self._count_nodes(pools))

    async def _count_nodes(self, pools: Sequence[Json]) -> dict[str, PoolNodes]:
        """A page holds only ten pools, so where most are empty it takes fewer calls to ask for the others by name."""
        nodes: dict[str, PoolNodes] = {}

        async def read(wanted: str | None) -> None:
            listing = self._sdk.list_pool_node_counts(filter=wanted, max_results=_NODE_COUNTS_PAGE)
            found: list[Json] = await self._calls.list("list_pool_node_counts", listing, dict)
            nodes.update({counts["poolId"].lower(): pool_state.nodes(counts) for counts in found})

        in_use = [f"poolId eq '{pool['id']}'" for pool in pools if not pool_state.is_empty(pool)]
        if len(in_use) * _NODE_COUNTS_PAGE <= len(pools):
            await run_concurrently(map(read, in_use))
        else:
            await run_concurrently([read(None)])
        return nodes

    async def get_pool(self, pool_id: str) -> Json | None:
        return await self._calls.read("get_pool", self._sdk.get_pool(pool_id))

    async def create_pool(self, body: Json) -> bool:
        request = self._sdk.create_pool(models.BatchPoolCreateOptions(body))
        return await self._calls.write("create_pool", request, unless=("PoolExists",))

    async def create_pool_with_identity(self, azure: AzureSpec, body: Json) -> bool:
        return await identity.create_pool(self._calls, azure, body)

    async def update_pool(self, pool_id: str, fields: Json, etag: str | None = None) -> bool:
        options = models.BatchPoolUpdateOptions(fields)
        condition = MatchConditions.IfNotModified if etag else None
        request = self._sdk.update_pool(pool_id, options, etag=etag, match_condition=condition)
        return await self._calls.write("update_pool", request, unless=(412,) if etag else ())

    async def replace_pool_properties(self, pool_id: str, fields: Json) -> None:
        request = self._sdk.replace_pool_properties(pool_id, models.BatchPoolReplaceOptions(fields))
        await self._calls.call("replace_pool_properties", request)

    async def delete_pool(self, pool_id: str) -> None:
        await self._calls.call("delete_pool", self._sdk.begin_delete_pool(pool_id), unless=_GONE_OR_BUSY)

    async def enable_autoscale(self, pool_id: str, formula: str, interval: str) -> bool:
        fields = {"autoScaleFormula": formula, "autoScaleEvaluationInterval": interval}
        request = self._sdk.enable_pool_auto_scale(pool_id, models.BatchPoolEnableAutoScaleOptions(fields))
        not_now = (409, "TooManyEnableAutoScaleRequests")
        return await self._calls.write("enable_pool_auto_scale", request, unless=not_now)

    async def disable_autoscale(self, pool_id: str) -> None:
        await self._calls.call("disable_pool_auto_scale", self._sdk.disable_pool_auto_scale(pool_id), unless=(409,))

    async def evaluate_autoscale(self, pool_id: str, formula: str) -> Json | None:
        options = models.BatchPoolEvaluateAutoScaleOptions({"autoScaleFormula": formula})
        return await self._calls.read("evaluate_pool_auto_scale", self._sdk.evaluate_pool_auto_scale(pool_id, options))

    async def resize_pool(self, pool_id: str, options: Json) -> None:
        request = self._sdk.begin_resize_pool(pool_id, models.BatchPoolResizeOptions(options))
        await self._calls.call("resize_pool", request, unless=(409,))

    async def stop_resize(self, pool_id: str) -> None:
        await self._calls.call("stop_pool_resize", self._sdk.begin_stop_pool_resize(pool_id), unless=(409,))

    async def list_nodes(self, pool_id: str, states: Sequence[str]) -> list[Json]:
        listing = self._sdk.list_nodes(pool_id, filter=_in_states(states) or None, select=_NODE_FIELDS)
        return await self._calls.list("list_nodes", listing, dict)

    async def remove_nodes(self, pool_id: str, node_ids: Sequence[str]) -> None:
        options = models.BatchNodeRemoveOptions({"nodeList": list(node_ids), "nodeDeallocationOption": "requeue"})
        await self._calls.call("remove_nodes", self._sdk.begin_remove_nodes(pool_id, options))

    async def close_node(self, pool_id: str, node_id: str) -> None:
        options = models.BatchNodeDisableSchedulingOptions({"nodeDisableSchedulingOption": "taskcompletion"})
        request = self._sdk.disable_node_scheduling(pool_id, node_id, options)
        await self._calls.call("disable_node_scheduling", request, unless=_GONE_OR_BUSY)

    async def open_node(self, pool_id: str, node_id: str) -> None:
        request = self._sdk.enable_node_scheduling(pool_id, node_id)
        await self._calls.call("enable_node_scheduling", request, unless=_GONE_OR_BUSY)

    async def list_live_jobs(self) -> Mapping[str, JobSummary]:
        return {job.id: job for job in await self._list_jobs(_in_states(_LIVE_JOB_STATES))}

    async def find_jobs(self, prefix: str) -> list[JobSummary]:
        return await self._list_jobs(f"startswith(id,'{prefix}')")

    async def _list_jobs(self, wanted: str) -> list[JobSummary]:
        return await self._calls.list("list_jobs", self._sdk.list_jobs(filter=wanted, select=_JOB_FIELDS), _summary)

    async def get_job(self, job_id: str) -> JobSummary | None:
        found = await self._calls.read("get_job", self._sdk.get_job(job_id, select=_JOB_FIELDS))
        return _summary(found) if found else None

    async def create_job(self, body: Json) -> None:
        await self._calls.call("create_job", self._sdk.create_job(models.BatchJobCreateOptions(body)))

    async def update_job(self, job_id: str, fields: Json) -> None:
        request = self._sdk.update_job(job_id, models.BatchJobUpdateOptions(fields))
        await self._calls.call("update_job", request, unless=_GONE_OR_BUSY)

    async def disable_job(self, job_id: str) -> None:
        request = self._sdk.begin_disable_job(job_id, models.BatchJobDisableOptions(disable_tasks="wait"))
        await self._calls.call("disable_job", request, unless=_GONE_OR_BUSY)

    async def enable_job(self, job_id: str) -> None:
        await self._calls.call("enable_job", self._sdk.begin_enable_job(job_id), unless=_GONE_OR_BUSY)

    async def terminate_job(self, job_id: str) -> None:
        options = models.BatchJobTerminateOptions(termination_reason="EndedByPoolkeeper")
        await self._calls.call("terminate_job", self._sdk.begin_terminate_job(job_id, options), unless=_GONE_OR_BUSY)

    async def delete_job(self, job_id: str) -> None:
        await self._calls.call("delete_job", self._sdk.begin_delete_job(job_id), unless=_GONE_OR_BUSY)

    async def add_tasks(self, job_id: str, bodies: Sequence[Json]) -> Mapping[str, Json]:
        """The SDK's own bulk add overlooks tasks that fail."""
        request = self._sdk.create_task_collection(job_id, models.BatchTaskGroup({"value": list(bodies)}))
        reply = await self._calls.read("create_task_collection", request) or {}
        errors: dict[str, Json] = {body["id"]: {"status": "servererror"} for body in bodies}
        for item in reply.get("value", []):
            if (status := item["status"].lower()) == "success":
                errors.pop(item["taskId"], None)
            else:
                errors[item["taskId"]] = (item.get("error") or {}) | {"status": status}
        return errors

    async def count_tasks(self, job_id: str) -> TaskCounts | None:
        counts = await self._calls.read("get_job_task_counts", self._sdk.get_job_task_counts(job_id))
        if counts is None:
            return None
        tasks = counts["taskCounts"]
        slots = counts["taskSlotCounts"]
        queued, running = (Amount(tasks[state], slots[state]) for state in ("active", "running"))
        return TaskCounts(queued, running, tasks["completed"])

    async def list_tasks(self, job_id: str, blocks: Sequence[int]) -> Mapping[int, Block]:
        wanted = " or ".join(f"startswith(id,'{ids.block_prefix(block)}')" for block in blocks)
        listing = self._sdk.list_tasks(job_id, filter=wanted, select=_TASK_FIELDS)
        found: dict[int, dict[str, TaskState]] = defaultdict(dict)
        for task in filter(None, await self._calls.list("list_tasks", listing, TaskState.read)):
            found[task.task // ids.BLOCK][ids.task_id(task.task, task.attempt)] = task
        return dict(found)

    async def find_tasks(self, job_id: str, states: Sequence[str]) -> list[TaskState]:
        listing = self._sdk.list_tasks(job_id, filter=_in_states(states) or None, select=_TASK_FIELDS)
        return list(filter(None, await self._calls.list("list_tasks", listing, TaskState.read)))

    async def list_queued_slots(self, job_id: str) -> list[int]:
        listing = self._sdk.list_tasks(job_id, filter="state eq 'active'", select=["id", "requiredSlots"])
        return await self._calls.list("list_tasks", listing, lambda task: int(task.get("requiredSlots", 1)))

    async def delete_task(self, job_id: str, task_id: str) -> None:
        await self._calls.call("delete_task", self._sdk.delete_task(job_id, task_id), unless=_GONE_OR_BUSY)

    async def measure_task_files(self, job_id: str, task_id: str) -> Mapping[str, int]:
        listing = self._sdk.list_task_files(job_id, task_id)
        try:
            files: list[Json] = await self._calls.list("list_task_files", listing, dict)
        except AzureApiError as refusal:
            if refusal.status in _GONE_OR_BUSY:
                return {}
            raise
        return {file["name"]: int(file["properties"]["contentLength"]) for file in files if file.get("properties")}

    async def read_task_file(self, job_id: str, task_id: str, name: str, span: range) -> bytes:
        async def read() -> bytes:
            wanted = f"bytes={span.start}-{span.stop - 1}"
            chunks = await self._sdk.download_task_file(job_id, task_id, name, ocp_range=wanted)
            return b"".join([chunk async for chunk in chunks])

        return await self._calls.call("download_task_file", read()) or b""
