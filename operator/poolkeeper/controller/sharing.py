"""Keeps a `NamespaceSharing` for each namespace that has pools, jobs or quotas, and runs its usage meter."""

import asyncio
from collections.abc import Callable, Iterable

from poolkeeper.api.usage import UsageSpec
from poolkeeper.backends.provider import Context
from poolkeeper.controller import owner_metrics
from poolkeeper.controller.cluster import Cluster
from poolkeeper.controller.namespace_sharing import NamespaceSharing
from poolkeeper.controller.tracked import Tracked
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.tracked_quota import TrackedQuota
from poolkeeper.controller.usage_store import UsageStore
from poolkeeper.planning.usage_record import UsageRecord


class Sharing:
    """Gives access to the quotas, owners and usage of every namespace."""

    def __init__(
        self, cluster: Cluster, context: Context, find: Callable[[str], Tracked | None], stores_usage: bool
    ) -> None:
        """`find` returns the job or pool that has a uid. A simulation has no use for stored usage."""
        self._cluster = cluster
        self._context = context
        self._find = find
        self._stores_usage = stores_usage
        self._namespaces: dict[str, NamespaceSharing] = {}
        self._meters: dict[str, asyncio.Task[None]] = {}
        self._started = False

    def of(self, namespace: str) -> NamespaceSharing:
        if namespace not in self._namespaces:
            store = UsageStore(self._cluster, namespace)
            if not self._stores_usage:
                store.record = UsageRecord(UsageSpec(), {})
            self._namespaces[namespace] = NamespaceSharing(namespace, store, self._context, self._find)
            self._start_meter(namespace)
        return self._namespaces[namespace]

    def start(self) -> None:
        """Call this only once all quotas are known, since the spend of any other quota is dropped."""
        self._started = True
        for namespace in self._namespaces:
            self._start_meter(namespace)

    def _start_meter(self, namespace: str) -> None:
        if self._started and self._stores_usage:
            sharing = self._namespaces[namespace]
            self._meters[namespace] = asyncio.create_task(sharing.meter.run(sharing.report_quotas))

    def on_quota_change(self, quota: TrackedQuota) -> None:
        sharing = self.of(quota.ref.namespace)
        namesake = sharing.quotas.get(quota.ref.name)
        if quota.gone and namesake is quota:
            del sharing.quotas[quota.ref.name]
        elif not quota.gone and (namesake is None or namesake.version <= quota.version):
            sharing.quotas[quota.ref.name] = quota
        sharing.meter.update_quotas()
        sharing.meter.save_soon()

    async def forget(self, namespace: str) -> None:
        """Call this when a namespace has no pools, jobs or quotas left. Its usage stays in the cluster."""
        if sharing := self._namespaces.pop(namespace, None):
            sharing.stop()
            if meter := self._meters.pop(namespace, None):
                meter.cancel()
                await asyncio.gather(meter, sharing.meter.flush(), return_exceptions=True)

    @property
    def namespaces(self) -> set[str]:
        return set(self._namespaces)

    def export_metrics(self, objects: Iterable[Tracked]) -> None:
        for gauge in owner_metrics.GAUGES:
            gauge.clear()
        for tracked in objects:
            if isinstance(tracked, TrackedJob) and (sharing := self._namespaces.get(tracked.ref.namespace)):
                sharing.metrics.export_job(tracked)
        for sharing in self._namespaces.values():
            sharing.metrics.export_quotas(sharing.quotas.values())

    async def stop(self) -> None:
        self._started = False
        await asyncio.gather(*map(self.forget, self.namespaces))
