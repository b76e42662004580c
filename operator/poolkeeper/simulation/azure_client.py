"""Answers the backend's calls from the Azure Batch in memory, by the rules of `AzureClient`."""

import math
from collections.abc import Mapping, Sequence

from poolkeeper.api.azure import AzureSpec
from poolkeeper.api.conditions import Reason
from poolkeeper.backends.azure import ids, marks
from poolkeeper.backends.azure.client import AccountPools, AzureApiError, JobSummary, TaskCounts
from poolkeeper.backends.azure.task_state import Block, TaskState
from poolkeeper.backends.azure.wire import Json, metadata, seconds
from poolkeeper.backends.history import RunId
from poolkeeper.simulation.azure_model import MemoryJob, MemoryPool, Sizes
from poolkeeper.simulation.azure_service import AzureService

_FORMULA_SPACING = 30
_STOPPED = {"code": "ResizeStopped", "message": "A user stopped the resize."}
_UNENDED = ("active", "disabling", "disabled", "enabling")


def _call_error(status: int, code: str, reason: Reason = Reason.CLOUD_UNAVAILABLE) -> AzureApiError:
    return AzureApiError(reason, f"the call failed with {status} {code}", status, code)


class MemoryAzureClient:
    """Implements `AzureClient` by reading and changing an `AzureService` directly, without HTTP."""

    def __init__(self, cloud: AzureService) -> None:
        self._cloud = cloud

    def _find_pool(self, pool_id: str) -> MemoryPool | None:
        self._cloud.catch_up()
        return self._cloud.pools.get(pool_id.lower())

    def _pool_to_change(self, pool_id: str) -> MemoryPool:
        """Return the pool with a new version, or raise the error that Azure gives."""
        pool = self._find_pool(pool_id)
        if pool is None:
            raise _call_error(404, "PoolNotFound")
        if pool.deleting:
            raise _call_error(409, "PoolBeingDeleted")
        pool.version += 1
        pool.changed()
        return pool

    def _job(self, job_id: str, *states: str) -> MemoryJob | None:
        """Return the job if it exists and, where `states` are given, is in one of them."""
        self._cloud.catch_up()
        job = self._cloud.jobs.get(job_id)
        return job if job and (not states or job.summary.state in states) else None

    async def snapshot(self) -> AccountPools:
        cloud = self._cloud
        cloud.catch_up()
        nodes = {pool_id: pool.count_nodes(cloud.now) for pool_id, pool in cloud.pools.items()}
        return AccountPools({pool_id: pool.view for pool_id, pool in cloud.pools.items()}, nodes)

    async def get_pool(self, pool_id: str) -> Json | None:
        pool = self._find_pool(pool_id)
        return pool.view if pool else None

    async def create_pool(self, body: Json) -> bool:
        if self._find_pool(body["id"]):
            return False
        pool = self._cloud.add_pool(body)
        if body.get("enableAutoScale"):
            self._cloud.enable_autoscale(pool, body["autoScaleFormula"], body["autoScaleEvaluationInterval"])
        return True

    async def create_pool_with_identity(self, azure: AzureSpec, body: Json) -> bool:
        return await self.create_pool({name: body[name] for name in ("id", "vmSize", "metadata")})

    async def update_pool(self, pool_id: str, fields: Json, etag: str | None = None) -> bool:
        if etag and (found := self._find_pool(pool_id)) and etag != found.view["eTag"]:
            return False
        pool = self._pool_to_change(pool_id)
        if pool.vms and fields.keys() - {"metadata"}:
            raise _call_error(409, "OperationInvalidForCurrentState")
        pool.body = pool.body | fields
        return True

    async def replace_pool_properties(self, pool_id: str, fields: Json) -> None:
        pool = self._pool_to_change(pool_id)
        pool.body = {name: value for name, value in pool.body.items() if name != "startTask"} | fields

    async def delete_pool(self, pool_id: str) -> None:
        if pool := self._find_pool(pool_id):
            pool.deleting = True
            pool.changed()
            for vm in list(pool.vms):
                self._cloud.remove_node(pool, vm)

    async def enable_autoscale(self, pool_id: str, formula: str, interval: str) -> bool:
        pool = self._pool_to_change(pool_id)
        if pool.resizing or self._cloud.now - pool.formula_sent_at < _FORMULA_SPACING:
            return False
        self._cloud.enable_autoscale(pool, formula, interval)
        return True

    async def disable_autoscale(self, pool_id: str) -> None:
        pool = self._pool_to_change(pool_id)
        pool.formula = None
        pool.next_evaluation = math.inf

    async def evaluate_autoscale(self, pool_id: str, formula: str) -> Json | None:
        if (pool := self._find_pool(pool_id)) is None:
            return None
        if pool.formula is None:
            raise _call_error(409, "OperationInvalidForCurrentState")
        return self._cloud.describe_run(self._cloud.evaluate(pool, formula))

    async def resize_pool(self, pool_id: str, options: Json) -> None:
        pool = self._pool_to_change(pool_id)
        if not pool.resizing and pool.formula is None:
            targets = Sizes(options["targetDedicatedNodes"], options["targetLowPriorityNodes"])
            self._cloud.resize(pool, targets, drain=options.get("nodeDeallocationOption") == "taskcompletion")

    async def stop_resize(self, pool_id: str) -> None:
        if (pool := self._pool_to_change(pool_id)).resizing:
            self._cloud.end_resize(pool, [_STOPPED])

    async def list_nodes(self, pool_id: str, states: Sequence[str]) -> list[Json]:
        pool = self._find_pool(pool_id)
        if pool is None:
            return []
        now = self._cloud.now
        nodes = [{"id": vm.name, "state": pool.state_of(vm, now), "isDedicated": vm.dedicated} for vm in pool.vms]
        return [node for node in nodes if not states or node["state"] in states]

    async def remove_nodes(self, pool_id: str, node_ids: Sequence[str]) -> None:
        pool = self._pool_to_change(pool_id)
        if pool.resizing or pool.formula is not None:
            raise _call_error(409, "OperationInvalidForCurrentState")
        for vm in [vm for vm in pool.vms if vm.name in node_ids]:
            self._cloud.remove_node(pool, vm)
        self._cloud.resize(pool, pool.held, drain=False)

    async def close_node(self, pool_id: str, node_id: str) -> None:
        if pool := self._find_pool(pool_id):
            pool.closed.update(vm for vm in pool.vms if vm.name == node_id)
            pool.changed()

    async def open_node(self, pool_id: str, node_id: str) -> None:
        if pool := self._find_pool(pool_id):
            pool.closed = {vm for vm in pool.closed if vm.name != node_id}
            self._cloud.fill(pool.id)

    async def list_live_jobs(self) -> Mapping[str, JobSummary]:
        return {job_id: job.summary for job_id, job in self._cloud.live_jobs.items()}

    async def find_jobs(self, prefix: str) -> list[JobSummary]:
        return [job.summary for job_id, job in self._cloud.jobs.items() if job_id.startswith(prefix)]

    async def get_job(self, job_id: str) -> JobSummary | None:
        job = self._job(job_id)
        return job.summary if job else None

    async def create_job(self, body: Json) -> None:
        job_id = body["id"]
        pool_id = body["poolInfo"]["poolId"].lower()
        if self._job(job_id):
            raise _call_error(409, "JobExists")
        if len(self._cloud.live_jobs) >= self._cloud.job_quota:
            raise _call_error(409, "ActiveJobAndScheduleQuotaReached", Reason.QUOTA_EXCEEDED)
        summary = JobSummary(job_id, pool_id, "active", body["priority"], False, metadata(body))
        job = self._cloud.add_job(summary, ids.job_uid(job_id) or job_id)
        job.run = RunId(ids.run_number(job_id) or 0, marks.run_began(summary.metadata))

    async def update_job(self, job_id: str, fields: Json) -> None:
        if job := self._job(job_id, *_UNENDED):
            items = metadata(fields) if "metadata" in fields else job.summary.metadata
            job.summary = job.summary._replace(priority=fields["priority"], metadata=items)
            self._cloud.move_job(job, job.summary.state)

    async def disable_job(self, job_id: str) -> None:
        if job := self._job(job_id, "active"):
            self._cloud.move_job(job, "disabling")

    async def enable_job(self, job_id: str) -> None:
        if job := self._job(job_id, "disabled"):
            self._cloud.move_job(job, "enabling")

    async def terminate_job(self, job_id: str) -> None:
        if job := self._job(job_id, *_UNENDED):
            self._cloud.move_job(job, "terminating")

    async def delete_job(self, job_id: str) -> None:
        if job := self._job(job_id):
            self._cloud.move_job(job, "deleting")

    async def add_tasks(self, job_id: str, bodies: Sequence[Json]) -> Mapping[str, Json]:
        if (job := self._job(job_id, *_UNENDED)) is None:
            if self._job(job_id):
                raise _call_error(409, "JobCompleted")
            raise _call_error(404, "JobNotFound")
        errors = {}
        for body in bodies:
            if body["id"] in job.tasks:
                errors[body["id"]] = {"status": "clienterror", "code": "TaskExists"}
            else:
                parsed = ids.parse_task_id(body["id"])
                timeout = body["constraints"].get("maxWallClockTime")
                assert parsed
                job.add(*parsed, body["requiredSlots"], seconds(timeout) if timeout else None)
        self._cloud.fill(job.summary.pool_id)
        return errors

    async def count_tasks(self, job_id: str) -> TaskCounts | None:
        job = self._job(job_id)
        return job.counts if job else None

    async def list_tasks(self, job_id: str, blocks: Sequence[int]) -> Mapping[int, Block]:
        job = self._job(job_id)
        return {block: job.blocks[block].copy() for block in blocks if block in job.blocks} if job else {}

    async def find_tasks(self, job_id: str, states: Sequence[str]) -> list[TaskState]:
        job = self._job(job_id)
        tasks = [task for block in job.blocks.values() for task in block.values()] if job else []
        return [task for task in tasks if not states or task.state in states]

    async def list_queued_slots(self, job_id: str) -> list[int]:
        job = self._job(job_id)
        return [task.slots for task in job.queue] if job else []

    async def delete_task(self, job_id: str, task_id: str) -> None:
        if (job := self._job(job_id)) and (task := job.tasks.get(task_id)):
            self._cloud.end_task(task)
            job.remove(task)

    async def measure_task_files(self, job_id: str, task_id: str) -> Mapping[str, int]:
        """Tasks in memory print nothing."""
        return {"stdout.txt": 0, "stderr.txt": 0}

    async def read_task_file(self, job_id: str, task_id: str, name: str, span: range) -> bytes:
        return b""
