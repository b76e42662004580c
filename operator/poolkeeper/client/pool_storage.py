"""Opens a pool's storage with the credentials that the user may read."""

import contextlib
import os
import posixpath
import shlex
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import FORBIDDEN, ApiError
from poolkeeper.backends.kubernetes.pods import pods_path
from poolkeeper.client.claim_pod import open_claim
from poolkeeper.client.copying import CopyRequest
from poolkeeper.client.pod_store import PodStore
from poolkeeper.client.pools import read_pool, secret_reader
from poolkeeper.client.session import Session
from poolkeeper.jobs.pool import Pool
from poolkeeper.settings import Settings
from poolkeeper.storage import Store, open_store
from poolkeeper.storage.folder import FolderStore

_PRINCIPAL_KEYS = ("tenantId", "clientId", "clientSecret")
# The container's name in the Helm chart.
_OPERATOR_CONTAINER = "operator"


@contextlib.asynccontextmanager
async def open_pool_storage(
    session: Session, pool_name: str, unlistable: Callable[[Problem], None], request: CopyRequest | None = None
) -> AsyncIterator[Store]:
    """`request` is the copy that the storage is opened for, so that a failure can suggest another way to make it."""
    pool = await read_pool(session, pool_name)
    if pool.spec.local:
        yield await _local_store(session, pool, unlistable, request)
        return
    storage = pool.spec.storage
    settings = session.cloud_settings()
    if storage is None:
        field = "persistentVolumeClaim" if pool.spec.kubernetes else "url"
        raise Problem(Reason.STORAGE_UNUSABLE, f"pool {pool.name} has no storage; set its spec.storage.{field}")
    opening: AbstractAsyncContextManager[Store]
    if not pool.spec.kubernetes:
        opening = open_store(storage.address, await _secret(session, pool, settings), settings)
    elif storage.url and storage.credentials_secret:
        opening = open_store(storage.address, await secret_reader(session)(storage.credentials_secret), settings)
    else:
        opening = open_claim(session, pool, unlistable=unlistable)
    async with opening as store:
        yield store


async def _local_store(
    session: Session, pool: Pool, unlistable: Callable[[Problem], None], request: CopyRequest | None
) -> Store:
    """Opens a local pool's storage, at the folder that the pool's status names.

    The spec is not trusted: it could name any folder of this machine, even if no operator allows the pool.
    """
    local = pool.status.local_storage
    if local is None:
        message = f"no operator has set up the storage of pool {pool.name}; see poolkeeper pool check {pool.name}"
        raise Problem(Reason.STORAGE_UNUSABLE, message)
    if local.host == socket.gethostname() and os.path.isdir(local.path):
        return FolderStore(Path(local.path), unlistable=unlistable)
    namespace, _ = await session.operator_deployment()
    pod_path = pods_path(namespace, local.host)
    # If the API server refuses, the host is not a pod, or not one that this user may see.
    with contextlib.suppress(ApiError):
        await session.connection.request("GET", pod_path)
        label = f"{local.host}:{local.path}"
        return PodStore(session.connection, pod_path, _OPERATOR_CONTAINER, local.path, label, unlistable=unlistable)
    where = f"the storage of pool {pool.name} is the folder {local.path} on {local.host}"
    if request is None:
        raise Problem(Reason.STORAGE_UNUSABLE, f"{where}, which you can't reach from here")
    remote_path = f"{namespace}/{local.host}:{posixpath.join(local.path, request.pool_path.lstrip('/'))}"
    local_path = os.path.join(".", request.local_path)
    paths = [local_path, remote_path] if request.is_upload else [remote_path, local_path]
    kubectl = ["kubectl", *session.login.kubectl_flags, "cp", *paths]
    raise Problem(Reason.STORAGE_UNUSABLE, f"{where}. If that is the operator's pod, run: {shlex.join(kubectl)}")


async def _secret(session: Session, pool: Pool, settings: Settings) -> dict[str, str] | None:
    """The credentials for a cloud pool's storage, or None to use the user's own cloud login."""
    storage = pool.spec.storage
    cloud = pool.spec.azure or pool.spec.google
    assert storage and cloud
    cause = f"pool {pool.name} names no Secret"
    if name := storage.credentials_secret or cloud.credentials_secret:
        try:
            secret = await secret_reader(session)(name)
        except ApiError as error:
            if error.status != FORBIDDEN:
                raise
            cause = f"you may not read Secret {name}"
        else:
            if storage.credentials_secret or pool.spec.google:
                return secret
            # The pool's accountKey is that of its Batch account.
            if all(map(secret.get, _PRINCIPAL_KEYS)):
                return {key: secret[key] for key in _PRINCIPAL_KEYS}
            cause = f"Secret {name} opens only the Batch account"
    if not settings.grants(grant := _identity_grant(pool)):
        advice = (
            "Set storage.credentialsSecret to a Secret that you may read, "
            f"or use your own cloud login with POOLKEEPER_IDENTITY_GRANTS={grant}"
        )
        raise Problem(Reason.IDENTITY_NOT_ALLOWED, f"no credentials for {storage.url}: {cause}. {advice}")
    return None


def _identity_grant(pool: Pool) -> str:
    """The identity grant that the operator would need for this pool."""
    azure = pool.spec.azure
    google = pool.spec.google
    account = None
    if azure:
        account = ".".join(azure.host.split(".")[:2])
    elif google:
        account = google.project
    return f"{pool.namespace}/{pool.spec.backend}/{account}"
