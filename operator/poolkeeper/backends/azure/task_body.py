"""The Batch job and tasks that an ArrayJob becomes."""

import json
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pyroaring import BitMap

from poolkeeper.api.azure import AzureSpec
from poolkeeper.backends.azure import pool_body
from poolkeeper.scheduling.job import Job
from poolkeeper.scheduling.packing import Packing

Json = dict[str, Any]

TASKS_A_CALL = 100
_BYTES_A_CALL = 900_000
_PREFIXES_A_FILTER = 20
_MOUNTS_DIR = "/mnt/batch/tasks/fsmounts"
OUTPUT_FILES = ("stdout.txt", "stderr.txt")


def job_prefix(job_uid: str) -> str:
    return f"pk-{job_uid}-"


def job_id(job_uid: str, pool_uid: str, rerun: int) -> str:
    return f"{job_prefix(job_uid)}{pool_uid[:8]}-{rerun}"


def task_prefix(index: int) -> str:
    return f"{index:06}-"


def task_id(index: int, attempt: int) -> str:
    return f"{task_prefix(index)}{attempt}"


def parse_task_id(text: str) -> tuple[int, int] | None:
    index, _, attempt = text.partition("-")
    return (int(index), int(attempt)) if index.isdecimal() and attempt.isdecimal() else None


def filters(indexes: BitMap) -> Iterator[str]:
    """Filters for the blocks of a hundred tasks that hold these, so that a poll reads only what is in flight."""
    blocks = sorted({index // 100 for index in indexes})
    for start in range(0, len(blocks), _PREFIXES_A_FILTER):
        yield " or ".join(f"startswith(id,'{block:04}')" for block in blocks[start : start + _PREFIXES_A_FILTER])


def blob_folder(namespace: str, name: str, job_uid: str, index: int) -> str:
    return f"{namespace}/{name}-{job_uid[:8]}/{index}"


def _settings(variables: dict[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in variables.items()]


def job_body(job: Job, batch_job_id: str, pool_id: str, priority: int) -> Json:
    assert job.inputs
    return {
        "id": batch_job_id,
        "displayName": f"{job.namespace}/{job.name}",
        "poolInfo": {"poolId": pool_id},
        "priority": priority,
        "commonEnvironmentSettings": _settings(job.inputs.env),
    }


@dataclass(frozen=True)
class TaskBuilder:
    azure: AzureSpec
    packing: Packing
    # The pool as Azure has it, which for an adopted pool the spec doesn't say.
    actual_pool: Json
    secrets: pool_body.Secrets

    @property
    def _containers(self) -> bool:
        return bool(self.actual_pool.get("virtualMachineConfiguration", {}).get("containerConfiguration"))

    def unsupported(self, job: Job) -> str | None:
        spec = job.spec
        if any(variable.value_from and variable.value_from.secret_manager for variable in spec.env):
            return "env from secretManager needs a Google pool"
        if not self._containers and (spec.image or spec.volumes):
            return "the pool doesn't run containers, so a job can have no image or volumes"
        mounts = self.actual_pool.get("mountConfiguration") or []
        names = {each["relativeMountPath"] for mount in mounts for each in mount.values() if each}
        for volume in spec.volumes:
            if volume.pool_mount is None:
                return "Azure mounts only by pool; add the volume to the pool's mounts, and name it in poolMount"
            if volume.pool_mount not in names | {mount.name for mount in self.azure.mounts}:
                return f"the pool has no mount {volume.pool_mount}"
        return None

    def task(self, job: Job, index: int) -> Json:
        spec, node, attempt = job.spec, self.packing.node, job.attempt(index)
        body: Json = {
            "id": task_id(index, attempt),
            "commandLine": shlex.join(spec.command),
            "requiredSlots": self.packing.slots_for(job.request(attempt, node)),
            "environmentSettings": _settings(job.shared_variables(attempt, node) | job.own_variables(index)),
        }
        if self._containers:
            image = spec.image or self.azure.containers.default_image
            body["containerSettings"] = {"imageName": image, "containerRunOptions": self._run_options(job)}
            body["commandLine"] = shlex.join(spec.command[1:])
        if spec.task_timeout:
            body["constraints"] = {"maxWallClockTime": f"PT{spec.task_timeout:.3f}S"}
        if self.azure.outputs:
            folder = blob_folder(job.namespace, job.name, job.uid, index)
            body["outputFiles"] = [self._upload(name, f"{folder}/{attempt}/{name}") for name in OUTPUT_FILES]
        return body

    def _run_options(self, job: Job) -> str:
        mounts = [
            f"--volume={_MOUNTS_DIR}/{volume.pool_mount}:{volume.mount_path}{':ro' * volume.read_only}"
            for volume in job.spec.volumes
        ]
        return shlex.join([*self.azure.containers.run_options, *mounts, f"--entrypoint={job.spec.command[0]}"])

    def _upload(self, name: str, path: str) -> Json:
        outputs = self.azure.outputs
        assert outputs
        container: Json = {"containerUrl": outputs.container_url, "path": path}
        if outputs.credentials_secret:
            token = pool_body.secret_value(self.secrets, outputs.credentials_secret, "sasToken")
            container["containerUrl"] += f"?{token.removeprefix('?')}"
        else:
            container |= pool_body.identity_reference(self.azure, "spec.azure.outputs")
        condition = {"uploadCondition": "taskcompletion"}
        return {"filePattern": f"../{name}", "destination": {"container": container}, "uploadOptions": condition}


def batches(tasks: Iterable[Json]) -> Iterator[list[Json]]:
    batch: list[Json] = []
    size = 0
    for task in tasks:
        own_size = len(json.dumps(task)) + 2
        if batch and (len(batch) == TASKS_A_CALL or size + own_size > _BYTES_A_CALL):
            yield batch
            batch, size = [], 0
        batch.append(task)
        size += own_size
    if batch:
        yield batch
