"""Builds the manifest of one try's pod."""

import hashlib
import json
import math
from pathlib import PurePosixPath

from poolkeeper.api import names
from poolkeeper.api.kubernetes import KubernetesSpec, NodeGroup, PodSecurity
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.storage import OWN_FOLDER
from poolkeeper.backends.kube_api import Json
from poolkeeper.backends.kubernetes.access import TASK_ACCOUNT
from poolkeeper.backends.kubernetes.pods import CONTAINER
from poolkeeper.backends.kubernetes.try_spec import Capacity, TrySpec
from poolkeeper.jobs import launcher
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef, JobSnapshot
from poolkeeper.jobs.task import TaskSpec, paths_overlap

STORAGE_PATH = "/mnt/storage"
_SCRATCH_PATH = "/mnt/scratch"
_GPU = "nvidia.com/gpu"
# The operator ends a try at its timeout. In case the operator is down, so does the kubelet, through
# activeDeadlineSeconds. That counts the image pull too, so these seconds are added.
_PULL_ALLOWANCE = 900
_LONGEST_DEADLINE = 2**31 - 1
_MANAGED_BY = "app.kubernetes.io/managed-by"
# An autoscaler that packs nodes tighter would throw the work away. Spot pods can't have these: Autopilot would bring
# no node for them, and Karpenter would not pass on the warning that their node is being taken.
_KEEP_ON_NODE = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}


def settings_digest_of(spec: PoolSpec, task: TaskSpec) -> str:
    """Returns the settings digest, which changes with every edit that could help a pod that doesn't start."""
    pool = spec.model_dump(mode="json", include={"kubernetes", "storage", "limit_memory"})
    return hashlib.sha256(json.dumps([pool, task.base_request, task.disk]).encode()).hexdigest()[:12]


def files_map_name(job: JobRef) -> str:
    """Names the ConfigMap with the launcher's variables, which are too large to repeat in every pod."""
    return f"poolkeeper-{job.uid}-launch-{job.rerun}"


def pod_body(pool: Pool, snapshot: JobSnapshot, try_spec: TrySpec, owner: Json, limit_cpu: bool) -> Json:
    task = snapshot.task
    settings = pool.spec.kubernetes
    assert settings
    labels = {
        _MANAGED_BY: "poolkeeper",
        names.JOB_UID_LABEL: try_spec.job.uid,
        names.JOB_LABEL: _as_label(try_spec.job.name),
        names.POOL_LABEL: _as_label(pool.name),
        names.INDEX_LABEL: str(try_spec.task),
    }
    annotations = _default_annotations(try_spec.capacity) | settings.annotations_on(try_spec.capacity == "Spot")
    metadata = {
        "name": try_spec.pod_name,
        "labels": settings.labels | labels,
        "annotations": annotations | {names.TRY_ANNOTATION: try_spec.model_dump_json()},
        # The finalizer keeps the pod readable until its result is recorded, whoever deletes the pod.
        "finalizers": [names.FINALIZER],
        # `kubectl drain` refuses to evict a pod that has no controller.
        "ownerReferences": [owner | {"controller": True}],
    }
    container = {
        "name": CONTAINER,
        "image": task.image,
        "command": [_unexpanded(word) for word in _command(task)],
        "env": _variables(pool, snapshot, try_spec),
        "envFrom": [{"configMapRef": {"name": files_map_name(try_spec.job)}}] if task.has_files else [],
        "resources": _resources(pool.spec, task, try_spec, limit_cpu),
    }
    spec = plain_pod_spec(pool.spec, try_spec.capacity, container)
    if task.needs_launcher:
        spec["volumes"].append({"name": "scratch", "emptyDir": {}})
        spec["containers"][0]["volumeMounts"].append({"name": "scratch", "mountPath": _SCRATCH_PATH})
    for number, path in enumerate(task.scratch_paths):
        spec["volumes"].append({"name": f"scratch-{number}", "emptyDir": {}})
        spec["containers"][0]["volumeMounts"].append({"name": f"scratch-{number}", "mountPath": path})
    if settings.shared_memory:
        in_memory = {"medium": "Memory", "sizeLimit": str(settings.shared_memory)}
        spec["volumes"].append({"name": "shared-memory", "emptyDir": in_memory})
        spec["containers"][0]["volumeMounts"].append({"name": "shared-memory", "mountPath": "/dev/shm"})
    if try_spec.timeout:
        spec["activeDeadlineSeconds"] = min(math.ceil(try_spec.timeout) + _PULL_ALLOWANCE, _LONGEST_DEADLINE)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def scratch_clash(task: TaskSpec) -> str:
    """Returns a message if one of the task's scratch volumes overlaps a folder that we mount, or else ""."""
    for own in map(PurePosixPath, task.scratch_paths):
        for ours in (STORAGE_PATH, _SCRATCH_PATH):
            if paths_overlap(str(own), ours):
                return f"the volume at {own} clashes with poolkeeper's own at {ours}; give it another mountPath"
    return ""


def _default_annotations(capacity: Capacity) -> dict[str, str]:
    return {} if capacity == "Spot" else _KEEP_ON_NODE


def without_pool_metadata(body: Json, capacity: Capacity) -> Json:
    """Returns the pod as it would be if its pool had no labels or annotations."""
    meta = body["metadata"]
    labels = {key: value for key, value in meta["labels"].items() if key.startswith((f"{names.GROUP}/", _MANAGED_BY))}
    annotations = _default_annotations(capacity) | {names.TRY_ANNOTATION: meta["annotations"][names.TRY_ANNOTATION]}
    return body | {"metadata": meta | {"labels": labels, "annotations": annotations}}


def plain_pod_spec(pool: PoolSpec, capacity: Capacity, container: Json) -> Json:
    """Returns a pod spec with all that the pool decides: where the container runs, as whom, and its storage."""
    settings = pool.kubernetes
    claim = pool.storage.persistent_volume_claim if pool.storage else None
    assert settings
    group = (settings.spot if capacity == "Spot" else settings.dedicated) or NodeGroup()
    security = settings.security_context or PodSecurity()
    container = container | {
        "securityContext": _container_security(security),
        "volumeMounts": [{"name": "storage", "mountPath": STORAGE_PATH}] if claim else [],
    }
    return {
        "restartPolicy": "Never",
        "enableServiceLinks": False,
        "containers": [container],
        "volumes": [{"name": "storage", "persistentVolumeClaim": {"claimName": claim}}] if claim else [],
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}} | security.wire(),
        **group.model_dump(mode="json", exclude_none=True, exclude={"annotations"}),
        **settings.model_dump(mode="json", exclude_none=True, include={"affinity", "runtime_class_name"}),
        **_identity(settings),
    }


def _identity(settings: KubernetesSpec) -> Json:
    stated = settings.model_dump(include={"service_account_name", "image_pull_secrets", "priority_class_name"})
    identity = {name: value for name, value in stated.items() if value}
    if not settings.service_account_name:
        identity |= {"serviceAccountName": TASK_ACCOUNT, "automountServiceAccountToken": False}
    return identity


def _container_security(security: PodSecurity) -> Json:
    """Root keeps the runtime's usual capabilities, without which package managers fail."""
    context: Json = {"allowPrivilegeEscalation": False}
    if security.run_as_non_root or security.run_as_user:
        context["capabilities"] = {"drop": ["ALL"]}
    return context


def _as_label(name: str) -> str:
    return name[:63].rstrip("-.")


def _unexpanded(text: str) -> str:
    """The kubelet replaces $(VAR) in commands and values, and reads $$ as $."""
    return text.replace("$", "$$")


def _command(task: TaskSpec) -> list[str]:
    if task.needs_launcher:
        return ["/bin/sh", "-c", launcher.shell_text(task), "poolkeeper", *task.command]
    return list(task.command)


def _storage_proof(pool: Pool, snapshot: JobSnapshot) -> str:
    """Returns what the launcher looks for to be sure that the storage is mounted, or "" for no check.

    A PersistentVolumeClaim with no bucket behind it has no marker. But it has our folder, once this job has published
    there.
    """
    if pool.storage_proof:
        return pool.storage_proof
    if snapshot.succeeded and snapshot.task.outputs is not None:
        return OWN_FOLDER
    return ""


def _variables(pool: Pool, snapshot: JobSnapshot, try_spec: TrySpec) -> list[Json]:
    task = snapshot.task
    assert task.inputs
    secret_keys = task.inputs.secret_keys
    values = {name: value for name, value in task.inputs.env.items() if name not in secret_keys}
    values |= task.shared_variables(try_spec.attempt, try_spec.request) | task.own_variables(try_spec.task)
    if pool.spec.storage:
        values |= launcher.storage_variables(task, STORAGE_PATH, _storage_proof(pool, snapshot))
    if task.needs_launcher:
        values[launcher.SCRATCH] = _SCRATCH_PATH
    if not task.has_files:
        values |= launcher.job_variables(task, try_spec.job.uid)
    return [
        *({"name": name, "value": _unexpanded(value)} for name, value in values.items()),
        *({"name": name, "valueFrom": {"secretKeyRef": key.wire()}} for name, key in secret_keys.items()),
    ]


def _resources(spec: PoolSpec, task: TaskSpec, try_spec: TrySpec, limit_cpu: bool) -> Json:
    request = try_spec.request
    amounts = {"memory": request.memory, _GPU: request.gpu, "ephemeral-storage": task.disk}
    requests = {"cpu": f"{request.cpu}m"} | {name: str(amount) for name, amount in amounts.items() if amount}
    is_limited = {"cpu": limit_cpu, "memory": spec.limit_memory is not False, _GPU: True}
    return {"requests": requests, "limits": {name: requests[name] for name in requests if is_limited.get(name)}}
