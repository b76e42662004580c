"""Opens a pool's storage with what the user may read."""

import contextlib
import os
import posixpath
import shlex
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import FORBIDDEN, ApiRefusal
from poolkeeper.backends.kubernetes.pods import pods_path
from poolkeeper.client.access import Access
from poolkeeper.client.claim_pod import open_claim
from poolkeeper.client.copying import CopyRequest
from poolkeeper.client.pod_store import PodStore
from poolkeeper.client.pools import read_pool, secret_reader
from poolkeeper.jobs.pool import Pool
from poolkeeper.settings import Settings
from poolkeeper.storage import Store, open_store
from poolkeeper.storage.folder import FolderStore
from poolkeeper.storage.transfer import CopyTotals

_PRINCIPAL_KEYS = ("tenantId", "clientId", "clientSecret")
# As the chart names it.
_OPERATOR_CONTAINER = "operator"


@contextlib.asynccontextmanager
async def open_pool_storage(access: Access, request: CopyRequest, totals: CopyTotals) -> AsyncIterator[Store]:
    pool = await read_pool(access, request.pool)
    if pool.spec.local:
        yield await _local_store(access, pool, request, totals)
        return
    storage, settings = pool.spec.storage, Settings()
    if storage is None:
        field = "persistentVolumeClaim" if pool.spec.kubernetes else "url"
        raise Problem(Reason.STORAGE_UNUSABLE, f"pool {pool.name} has no storage; set its spec.storage.{field}")
    opening: AbstractAsyncContextManager[Store]
    if not pool.spec.kubernetes:
        opening = open_store(storage.address, await _secret(access, pool, settings), settings)
    elif storage.url and storage.credentials_secret:
        opening = open_store(storage.address, await secret_reader(access)(storage.credentials_secret), settings)
    else:
        opening = open_claim(access, pool, unlistable=totals.fail)
    async with opening as store:
        yield store


async def _local_store(access: Access, pool: Pool, request: CopyRequest, totals: CopyTotals) -> Store:
    """From the status. The spec could name any folder of this machine, though no operator allows the pool."""
    local = pool.status.local_storage
    if local is None:
        message = f"no operator has set up the storage of pool {pool.name}; see `kubectl describe epool {pool.name}`"
        raise Problem(Reason.STORAGE_UNUSABLE, message)
    if local.host == socket.gethostname() and os.path.isdir(local.path):
        return FolderStore(Path(local.path), unlistable=totals.fail)
    namespace, _ = await access.operator_deployment()
    pod_path = pods_path(namespace, local.host)
    # A refusal means that the host is no pod, or none that this user may see.
    with contextlib.suppress(ApiRefusal):
        await access.connection.request("GET", pod_path)
        label = f"{local.host}:{local.path}"
        return PodStore(access.connection, pod_path, _OPERATOR_CONTAINER, local.path, label, unlistable=totals.fail)
    there = f"{namespace}/{local.host}:{posixpath.join(local.path, request.pool_path.lstrip('/'))}"
    here = os.path.join(".", request.local_path)
    words = ["kubectl", *access.login.kubectl_flags, "cp", *([here, there] if request.is_upload else [there, here])]
    where = f"the storage of pool {pool.name} is the folder {local.path} on {local.host}"
    raise Problem(Reason.STORAGE_UNUSABLE, f"{where}. If that is the operator's pod, run: {shlex.join(words)}")


async def _secret(access: Access, pool: Pool, settings: Settings) -> dict[str, str] | None:
    """None for the user's own cloud login."""
    storage, cloud = pool.spec.storage, pool.spec.azure or pool.spec.google
    assert storage and cloud
    lack = f"pool {pool.name} names no Secret"
    if name := storage.credentials_secret or cloud.credentials_secret:
        try:
            secret = await secret_reader(access)(name)
        except ApiRefusal as refusal:
            if refusal.status != FORBIDDEN:
                raise
            lack = f"you may not read Secret {name}"
        else:
            if storage.credentials_secret or pool.spec.google:
                return secret
            # The pool's accountKey is that of its Batch account.
            if all(map(secret.get, _PRINCIPAL_KEYS)):
                return {key: secret[key] for key in _PRINCIPAL_KEYS}
            lack = f"Secret {name} opens only the Batch account"
    if (grant := _grant(pool)) not in settings.identity_grants:
        advice = (
            "Set storage.credentialsSecret to a Secret that you may read, "
            f"or use your own cloud login with POOLKEEPER_IDENTITY_GRANTS={grant}"
        )
        raise Problem(Reason.IDENTITY_NOT_ALLOWED, f"nothing opens {storage.url}: {lack}. {advice}")
    return None


def _grant(pool: Pool) -> str:
    """The one that the operator would need for this pool."""
    azure, google = pool.spec.azure, pool.spec.google
    account = ".".join(azure.host.split(".")[:2]) if azure else google and google.project
    return f"{pool.namespace}/{pool.spec.backend}/{account}"
