"""Keeps the manager in step with the cluster, through kopf's watches."""

import asyncio
import itertools
from collections.abc import Collection, Container, Iterator
from typing import Any, cast

import kopf

from poolkeeper.api import names
from poolkeeper.controller.cluster import Body
from poolkeeper.controller.manager import Manager
from poolkeeper.kube import kopf_logs
from poolkeeper.kube.kopf_login import kopf_login

# A page is parsed in one go, and a job with 100,000 items takes 7 MiB until the manager has packed it.
_OBJECTS_PER_PAGE = 10


class _EndlessBackoffs:
    """Retry delays without end, since kopf stops every watch once they run out, even for a 403 in one namespace."""

    def __iter__(self) -> Iterator[float]:
        return itertools.chain([1.0] * 10, itertools.repeat(5.0))


class _NoDiffs(kopf.DiffBaseStorage):
    """By default kopf copies the whole object at every event, for change handlers. We have none."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


async def start_kopf(manager: Manager, namespaces: list[str], unread: Container[str]) -> Collection[asyncio.Task[Any]]:
    """Event handlers only: kopf's other kinds keep state on each object, at several writes apiece.

    New pools in the `unread` namespaces are left to the sweep, which reads their jobs first.
    """
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf_login)
    one_at_a_time = asyncio.Lock()

    async def on_event(event: kopf.RawEvent, resource: kopf.Resource, **_: Any) -> None:
        body = cast(Body, event["object"])
        meta = body["metadata"]
        is_new_pool = resource.kind == names.POOL_KIND and meta["uid"] not in manager.known
        if event["type"] == "DELETED":
            manager.deleted(meta["uid"], body)
        elif "items" in body.get("spec", {}):
            # Jobs with items are taken in one at a time, so that health checks are answered between them.
            async with one_at_a_time:
                manager.changed(names.JOB_KIND, body)
                await asyncio.sleep(0)
        elif not (is_new_pool and meta["namespace"] in unread):
            manager.changed(resource.kind or "", body)

    for kind in names.WATCHED_KINDS:
        kopf.on.event(names.GROUP, names.VERSION, names.PLURALS[kind], id=kind, registry=registry)(on_event)
    kopf_logs.drop_noise()
    return await kopf.spawn_tasks(
        registry=registry,
        settings=_settings(),
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
        # Only peering uses it. The default looks up the user's name, and a pod's uid may have none.
        identity=cast(Any, "poolkeeper"),
    )


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.watching.chunk_size = _OBJECTS_PER_PAGE
    settings.networking.connect_timeout = 10
    settings.networking.error_backoffs = _EndlessBackoffs()
    settings.queueing.idle_timeout = 0.5
    settings.queueing.exit_timeout = 0.1
    settings.process.ultimate_exiting_timeout = None
    return settings
