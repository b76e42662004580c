"""Reads and writes one namespace's BatchUsages."""

import asyncio

from poolkeeper.api import usage
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.usage import UsageSpec
from poolkeeper.controller.cluster import Body, Cluster, version_of
from poolkeeper.planning.usage_record import UsageRecord, month_of

_MONTHS_KEPT = 60


class UsageStore:
    """Holds a namespace's `UsageRecord`, saves it, and moves each day that has ended to its month."""

    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self._cluster = cluster
        self._namespace = namespace
        # None until it has been read.
        self.record: UsageRecord | None = None
        self._version: int | None = None
        self._lock = asyncio.Lock()

    async def _read_all(self) -> dict[str, Body]:
        return {body["metadata"]["name"]: body for body in await self._cluster.list_usage(self._namespace)}

    async def load(self) -> None:
        bodies = await self._read_all()
        current = bodies.get(usage.CURRENT)
        try:
            specs = {name: UsageSpec.model_validate(body["spec"]) for name, body in bodies.items()}
            self.record = UsageRecord(specs.get(usage.CURRENT, UsageSpec()), usage.packed_days(bodies.values()))
        except (ValueError, TypeError):
            advice = "restore it from a backup, or delete it and lose what it counts; see kubectl get batchusages"
            message = f"a BatchUsage is damaged, or was written by a later release; {advice}"
            raise Problem(Reason.USAGE_UNREADABLE, message) from None
        self._version = version_of(current["metadata"]) if current else None

    async def save(self, now: float) -> None:
        """Returns once the record, as it is now, is in the cluster. It is dropped if the cluster has a later one."""
        async with self._lock:
            record = self.record
            if record and record.has_changed:
                await self._write_current(record, now)

    async def _write_current(self, record: UsageRecord, now: float) -> None:
        record.serial += 1
        record.has_changed = False
        spec = record.to_store(now).wire()
        try:
            while (version := await self._write(usage.CURRENT, spec, self._version)) is None:
                # An earlier write of ours got no answer, or someone has restored or deleted the object.
                stored = (await self._read_all()).get(usage.CURRENT)
                if stored and stored["spec"].get("serial", 0) > record.serial:
                    self.record = None
                    return
                stored_version = version_of(stored["metadata"]) if stored else None
                if stored_version == self._version:
                    raise Problem(Reason.KUBERNETES_UNAVAILABLE, "the namespace takes no BatchUsage")
                self._version = stored_version
            self._version = version
        except BaseException:
            record.has_changed = True
            raise

    async def _write(self, name: str, spec: Body, version: int | None) -> int | None:
        return await self._cluster.replace_usage(self._namespace, name, spec, version)

    async def archive(self, now: float) -> None:
        """A day is written to its month before it leaves `current`. Writing it again changes nothing."""
        record = self.record
        ended = record.ended_days(now) if record else {}
        if not (record and ended):
            return
        months = await self._read_all()
        months.pop(usage.CURRENT, None)
        for month in {month_of(day) for day in ended}:
            stored = months.get(month)
            days = {day: packed for day, packed in ended.items() if month_of(day) == month}
            spec = UsageSpec(days=(stored["spec"].get("days", {}) if stored else {}) | days)
            if await self._write(month, spec.wire(), version_of(stored["metadata"]) if stored else None):
                record.days = {day: rows for day, rows in record.days.items() if day not in days}
                record.has_changed = True
        for month in sorted(months)[:-_MONTHS_KEPT]:
            await self._cluster.delete_usage(self._namespace, month)
