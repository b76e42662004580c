"""The Batch job and tasks that an ArrayJob becomes."""

import json
import shlex
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from poolkeeper.api.azure import AzureSpec
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.units import Resources
from poolkeeper.backends import gpus
from poolkeeper.backends.azure import container, ids, launcher, stored_script
from poolkeeper.backends.azure.storage import IN_CONTAINER, NodeStorage
from poolkeeper.backends.azure.stored_script import StoredScript
from poolkeeper.backends.azure.support import PoolFeatures
from poolkeeper.backends.azure.uploads import Upload
from poolkeeper.backends.azure.wire import Json, metadata_items
from poolkeeper.backends.output import TryAddress
from poolkeeper.jobs.launcher import cloud_time_limit, file_variables, storage_variables, time_variables
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.jobs.task import TaskSpec
from poolkeeper.planning.packing import Packing

_TASKS_A_CALL = 100
_BYTES_A_CALL = 900_000
# How long a node keeps a task's folder. Azure's default of a week fills a busy node's disk.
_KEEP_OUTPUT_SECONDS = 24 * 3600
_KEEP_WORK_SECONDS = 3600


def job_body(
    snapshot: JobSnapshot, batch_job_id: str, pool_id: str, priority: int, marks: Mapping[str, str], has_storage: bool
) -> Json:
    body = {
        "id": batch_job_id,
        "displayName": f"{snapshot.job.namespace}/{snapshot.job.name}",
        "poolInfo": {"poolId": pool_id},
        "priority": priority,
        "commonEnvironmentSettings": launcher.job_settings(snapshot.task, snapshot.job.uid, has_storage),
    }
    if marks:
        return body | {"metadata": metadata_items(marks)}
    return body


@dataclass(frozen=True)
class _Common:
    """What the tasks of one attempt have in common. A long script is quoted once, and their bodies share it."""

    body: Json
    size: int
    variables: dict[str, str]


@dataclass(frozen=True)
class TaskBuilder:
    """Builds the request bodies that add a job's tasks to its Batch job, for one pool as it is now."""

    spec: PoolSpec
    packing: Packing
    # The pool as Azure has it. The spec doesn't describe an adopted pool.
    actual_pool: Json
    storage: NodeStorage | None
    uploads: Sequence[Upload]
    storage_proof: str
    # Writes a file to the storage, or raises `Problem`.
    keep_file: Callable[[str, bytes], Awaitable[None]]

    @property
    def azure(self) -> AzureSpec:
        assert self.spec.azure
        return self.spec.azure

    @property
    def features(self) -> PoolFeatures:
        return PoolFeatures.of(self.spec, self.actual_pool)

    async def store_script(self, task: TaskSpec) -> StoredScript | None:
        """Write the task's script to the storage if it is too large. None if the requests are to hold the script."""
        script = stored_script.script_for(task) if self.storage else None
        if script is None:
            return None
        try:
            await self.keep_file(script.path, script.content)
        except Problem as problem:
            if problem.cause.reason is Reason.CLOUD_UNAVAILABLE:
                raise
            # Perhaps only the nodes may write to the storage. Azure may still accept the large requests.
            return None
        return script

    def batches(
        self, snapshot: JobSnapshot, indexes: Iterable[int], stored: StoredScript | None
    ) -> Iterator[dict[int, Json]]:
        """Yield the tasks' bodies by index, as many at a time as one call can add."""
        task = snapshot.task
        gpu_variables = gpus.variables(snapshot.task, self.packing.node)
        commons: dict[tuple[int, Resources, tuple[str, ...]], _Common] = {}
        batch: dict[int, Json] = {}
        size = 0
        for index in indexes:
            attempt = snapshot.attempt(index)
            variables = task.own_variables(index)
            request = snapshot.request(index, self.packing.node)
            key = (attempt, request, launcher.escaped_names(variables))
            if (common := commons.get(key)) is None:
                common = commons[key] = self._common(task, attempt, request, variables, stored)
            settings = launcher.settings(common.variables | variables | gpu_variables)
            own: Json = {"id": ids.task_id(index, attempt), "environmentSettings": settings}
            if self.uploads:
                tried = TryAddress(snapshot.job, index, attempt)
                own["outputFiles"] = [file for upload in self.uploads for file in upload.output_files(tried)]
            own_size = common.size + len(json.dumps(own))
            if batch and (len(batch) == _TASKS_A_CALL or size + own_size > _BYTES_A_CALL):
                yield batch
                batch = {}
                size = 0
            batch[index] = common.body | own
            size += own_size
        if batch:
            yield batch

    def _common(
        self,
        task: TaskSpec,
        attempt: int,
        request: Resources,
        own_variables: Mapping[str, str],
        stored: StoredScript | None,
    ) -> _Common:
        """`own_variables` are one task's, and are used only to tell which names must be escaped."""
        node = self.packing.node
        containers = self.azure.containers
        in_container = self.features.containers
        runs_as_image = in_container and containers.run_as == "Image"
        arguments = launcher.arguments(
            task, node, own_variables, in_container, self.storage, self.storage_proof, stored
        )
        variables = task.shared_variables(attempt, request) | time_variables(task)
        if self.storage and not stored and stored_script.has_large_files(task):
            variables |= file_variables(task)
        retention = self.azure.keep_task_files
        if retention is None:
            retention = _KEEP_OUTPUT_SECONDS if runs_as_image else _KEEP_WORK_SECONDS
        program, *rest = arguments
        body: Json = {
            "commandLine": shlex.join(rest if in_container else arguments),
            "requiredSlots": self.packing.slots_for(request),
            "constraints": {"retentionTime": f"PT{retention:.0f}S"},
        }
        if in_container:
            mounts = container.Mounts.of(self.actual_pool, task, self.storage, self.storage_proof)
            memory_limit = request.memory if self.spec.limit_memory else 0
            options = container.run_options(containers, task, node, program, memory_limit, mounts)
            body["containerSettings"] = container.settings(containers, self.actual_pool, task, options, mounts)
            if self.storage:
                variables |= storage_variables(task, IN_CONTAINER, self.storage_proof)
        if runs_as_image:
            # Unless the task runs as an admin, Batch puts its own user in place of the image's.
            body["userIdentity"] = {"autoUser": {"scope": "pool", "elevationLevel": "admin"}}
        if seconds := cloud_time_limit(task):
            body["constraints"]["maxWallClockTime"] = f"PT{seconds:.3f}S"
        return _Common(body, len(json.dumps(body)), variables)
