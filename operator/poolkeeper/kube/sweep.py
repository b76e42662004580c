"""Checks the manager's objects against a list at intervals.

A watch can miss a deletion while it reconnects, or go silent.
"""

import asyncio
import logging

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import FORBIDDEN, NOT_FOUND, ApiError
from poolkeeper.clock import Clock
from poolkeeper.controller.cluster import Ref, version_of
from poolkeeper.controller.manager import Manager
from poolkeeper.kube.cluster import KubeCluster

log = logging.getLogger(__name__)

# The API server decodes every object for a list, so many objects are listed less often.
_SHORTEST_PAUSE = 30.0
_LONGEST_PAUSE = 150.0
_OBJECTS_PER_SECOND = 100
_CATCH_UP = 3.0


def seconds_between_lists(objects: int) -> float:
    return min(max(objects / _OBJECTS_PER_SECOND, _SHORTEST_PAUSE), _LONGEST_PAUSE)


class Sweeper:
    """Lists all quotas, pools and jobs, and tells the manager of the changes and deletions that the watches missed."""

    def __init__(self, cluster: KubeCluster, manager: Manager, namespaces: list[str], clock: Clock) -> None:
        self._cluster = cluster
        self._manager = manager
        self._clock = clock
        self._scopes: list[str | None] = [*namespaces] or [None]
        # The namespaces that the last list was refused in.
        self._forbidden: set[str] = set()
        # The namespaces whose jobs have not been read since a list was refused. A pool there that didn't see its jobs
        # yet would shrink.
        self.unread: set[str] = set()
        self.swept_at = self._clock.steady()

    async def list_all(self) -> dict[Ref, int]:
        """Returns each object's resource version.

        A namespace that may not be read is left out, so that others go on.
        """
        listed: dict[Ref, int] = {}
        for scope in self._scopes:
            try:
                listed |= await self._list(scope)
            except ApiError as error:
                if error.status == NOT_FOUND:
                    message = "the CRDs are not installed; install the chart, or run: kubectl apply -f crds/"
                    raise Problem(Reason.KUBERNETES_UNAVAILABLE, message) from None
                if error.status != FORBIDDEN or scope is None:
                    raise
                if scope not in self._forbidden:
                    log.warning("namespace %s is not served until it may be read: %s", scope, error)
                self._forbidden.add(scope)
                self.unread.add(scope)
            else:
                if scope in self._forbidden:
                    log.info("namespace %s may be read again", scope)
                    self._forbidden.remove(scope)
        return listed

    async def _list(self, scope: str | None) -> dict[Ref, int]:
        return {
            Ref(kind, meta["namespace"], meta["name"], meta["uid"]): version_of(meta)
            for kind in names.WATCHED_KINDS
            async for meta in self._cluster.list_metadata(kind, scope)
        }

    async def wait_until_listed(self, listed: dict[Ref, int]) -> None:
        known = self._manager.known
        count = len(known)
        grew_at = self._clock.steady()
        while any(ref.uid not in known for ref in reversed(listed)):
            await asyncio.sleep(0.02)
            if len(known) != count:
                count = len(known)
                grew_at = self._clock.steady()
            elif self._clock.steady() - grew_at > _CATCH_UP and await self._sweep():
                return

    async def sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(seconds_between_lists(len(self._manager.known)))
            await self._sweep()

    async def _sweep(self) -> bool:
        known_before = {tracked.ref for tracked in self._manager.known.values()}
        try:
            listed = await self.list_all()
            for ref in known_before - listed.keys():
                if ref.namespace not in self._forbidden:
                    self._manager.deleted(ref.uid)
            await asyncio.sleep(_CATCH_UP)
            await self._catch_up(names.QUOTA_KIND, listed)
            await self._catch_up(names.JOB_KIND, listed)
            if self.unread - self._forbidden:
                await self._manager.jobs_loaded()
                self.unread &= self._forbidden
            await self._catch_up(names.POOL_KIND, listed)
        except Problem as problem:
            log.warning("can't list pools and jobs: %s", problem)
            return False
        self.swept_at = self._clock.steady()
        return True

    async def _catch_up(self, kind: str, listed: dict[Ref, int]) -> None:
        known = self._manager.known
        for ref, version in listed.items():
            is_behind = ref.uid not in known or known[ref.uid].version < version
            if ref.kind == kind and is_behind and (body := await self._cluster.read(kind, ref.namespace, ref.name)):
                self._manager.changed(kind, body)
