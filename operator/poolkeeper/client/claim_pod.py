"""A pod that mounts a pool's PersistentVolumeClaim while a copy runs. It is created with the user's own rights."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import FORBIDDEN, ApiError, Json
from poolkeeper.backends.kubernetes.pod_body import STORAGE_PATH, plain_pod_spec
from poolkeeper.backends.kubernetes.pods import CONTAINER, pods_path, wait_cause_of_status
from poolkeeper.client.pod_store import PodStore
from poolkeeper.client.session import Session
from poolkeeper.jobs.pool import Pool

_START_TIMEOUT_SECONDS = 300.0
_POLL_SECONDS = 0.25
# The pod exits after this long, in case the command that created it was killed.
_LIFETIME_SECONDS = 24 * 3600
_REQUESTS = {"cpu": "100m", "memory": "128Mi"}
_ANY_NON_ROOT_USER = 65532


@contextlib.asynccontextmanager
async def open_claim(session: Session, pool: Pool, unlistable: Callable[[Problem], None]) -> AsyncIterator[PodStore]:
    connection = session.connection
    claim = pool.spec.storage.persistent_volume_claim if pool.spec.storage else None
    if not pool.status.copy_image:
        raise Problem(Reason.STORAGE_UNUSABLE, f"no operator serves pool {pool.name}; see kubectl describe epool")
    owner = (await session.read(names.POOL_KIND, pool.name))["metadata"]["uid"]
    try:
        created = await connection.request("POST", pods_path(pool.namespace), _body(pool, owner))
    except ApiError as error:
        reason = Reason.INVALID_CREDENTIALS if error.status == FORBIDDEN else Reason.STORAGE_UNUSABLE
        raise Problem(
            reason,
            f"copying needs a pod that mounts PersistentVolumeClaim {claim}, "
            f"but the cluster refused to create it: {error.said}",
        ) from None
    path = pods_path(pool.namespace, created["metadata"]["name"])
    try:
        await _until_running(session, path, f"the pod for copying to or from PersistentVolumeClaim {claim} can't start")
        yield PodStore(
            connection, path, CONTAINER, STORAGE_PATH, f"claim {pool.namespace}/{claim}", unlistable=unlistable
        )
    finally:
        with contextlib.suppress(Problem):
            await connection.request("DELETE", path, {"gracePeriodSeconds": 0})


def _body(pool: Pool, pool_uid: str) -> Json:
    settings = pool.spec.kubernetes
    assert settings
    container = {
        "name": CONTAINER,
        "image": pool.status.copy_image,
        "command": ["sleep", str(_LIFETIME_SECONDS)],
        "resources": {"requests": _REQUESTS, "limits": _REQUESTS | {"cpu": "1"}},
    }
    on_spot = pool.spec.on_spot and not settings.dedicated
    spec = plain_pod_spec(pool.spec, "Spot" if on_spot else "Dedicated", container)
    # A new claim belongs to root, whoever the image's user is.
    security = spec["securityContext"]
    security.setdefault("runAsUser", _ANY_NON_ROOT_USER if security.get("runAsNonRoot") else 0)
    owner = {"apiVersion": names.API_VERSION, "kind": names.POOL_KIND, "name": pool.name, "uid": pool_uid}
    metadata = {"labels": settings.labels, "annotations": settings.annotations_on(on_spot), "ownerReferences": [owner]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata | {"generateName": "poolkeeper-cp-"}, "spec": spec}


async def _until_running(session: Session, path: str, error_prefix: str) -> None:
    """Waits for the pod to run. Of its errors only a lack of nodes is waited out, since an autoscaler may add one."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _START_TIMEOUT_SECONDS
    while (status := (await session.connection.request("GET", path))["status"])["phase"] != "Running":
        cause = wait_cause_of_status(status)
        is_hopeless = status["phase"] != "Pending" or (cause and cause.reason is not Reason.UNSCHEDULABLE)
        if is_hopeless or loop.time() > deadline:
            why = cause.message if cause else status.get("message", f"it is {status['phase']}")
            message = f"{error_prefix}: {why}"
            if cause and cause.reason is Reason.IMAGE_NOT_PULLED:
                message += "; set the chart's kubernetesPools.copyImage to any image with a shell"
            raise Problem(Reason.STORAGE_UNUSABLE, message)
        await asyncio.sleep(_POLL_SECONDS)
