"""Deletes the pools and jobs of a namespace that is being deleted.

From Kubernetes 1.33 a namespace loses its pods before anything else. One pod that can't terminate would keep its
cloud pools running, and billed.
"""

import asyncio
import contextlib
import logging

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem
from poolkeeper.backends.kube_api import FORBIDDEN, METADATA, ApiError, KubeApi, read_if_there
from poolkeeper.controller.cluster import Gone
from poolkeeper.controller.manager import Manager

log = logging.getLogger(__name__)

_INTERVAL = 60.0
_MIN_INTERVAL = 5.0


async def empty_deleted_namespaces_forever(api: KubeApi, manager: Manager, speedup: float) -> None:
    while True:
        await asyncio.sleep(max(_INTERVAL / speedup, _MIN_INTERVAL))
        for namespace in {pool.namespace for pool in manager.pool_names()}:
            try:
                if await _is_being_deleted(api, namespace):
                    await _delete_all(manager, namespace)
            except Problem as problem:
                log.warning("can't delete the pools and jobs of namespace %s: %s", namespace, problem)


async def _is_being_deleted(api: KubeApi, namespace: str) -> bool:
    try:
        body = await read_if_there(api, f"/api/v1/namespaces/{namespace}", METADATA)
    except ApiError as error:
        # The operator's Role goes only after the pods, and then Kubernetes deletes the rest by itself.
        if error.status == FORBIDDEN:
            return False
        raise
    return body is not None and "deletionTimestamp" in body["metadata"]


async def _delete_all(manager: Manager, namespace: str) -> None:
    in_namespace = [tracked for tracked in manager.known.values() if tracked.ref.namespace == namespace]
    for tracked in in_namespace:
        if not tracked.leaving and tracked.ref.kind != names.QUOTA_KIND:
            with contextlib.suppress(Gone):
                await tracked.cluster.delete(tracked.ref, tracked.generation)
