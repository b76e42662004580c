"""A Kubernetes API in memory, with the versions, finalizers and watch that the loops rely on."""

import asyncio
import itertools
import uuid
from collections import deque
from typing import NamedTuple

from poolkeeper.api.conditions import Cause, timestamp
from poolkeeper.clock import Clock
from poolkeeper.controller.cluster import Body, Conflict, Data, Gone, Ref, version_of
from poolkeeper.controller.manager import Manager

_EVENTS_KEPT = 1000


class Posted(NamedTuple):
    """A Kubernetes Event that the operator has posted about an object."""

    about: Ref
    cause: Cause


class MemoryCluster:
    """Stands in for the API server, and tells a manager of each change.

    A write replaces an object's body, so a body that was handed out never changes.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.objects: dict[Ref, Body] = {}
        # Secrets, ConfigMaps and BatchUsages are keyed by namespace and name.
        self.secrets: dict[tuple[str, str], Data] = {}
        self.config_maps: dict[tuple[str, str], Data] = {}
        self.usages: dict[tuple[str, str], Body] = {}
        self.events: deque[Posted] = deque(maxlen=_EVENTS_KEPT)
        self.watcher: Manager | None = None
        self._versions = itertools.count(1)

    def watch(self, manager: Manager) -> None:
        """Show the manager every object, and start the manager."""
        self.watcher = manager
        for ref, body in self.objects.items():
            manager.changed(ref.kind, body)
        manager.start()

    def create(self, kind: str, namespace: str, name: str, spec: object, **metadata: object) -> Ref:
        """Add an object. `spec` is either as in a manifest, or parsed already."""
        ref = Ref(kind, namespace, name, str(uuid.UUID(int=next(self._versions) * (2**96 + 1))))
        names = {"namespace": namespace, "name": name, "uid": ref.uid}
        created = {"generation": 1, "creationTimestamp": timestamp(self._clock.now())}
        self.store(ref, {"metadata": names | created | metadata, "spec": spec})
        return ref

    def store(self, ref: Ref, body: Body) -> int:
        """Write an object, and return its new version. A deleted object goes with its last finalizer."""
        version = next(self._versions)
        body = body | {"metadata": body["metadata"] | {"resourceVersion": str(version)}}
        is_gone = "deletionTimestamp" in body["metadata"] and not body["metadata"].get("finalizers")
        if is_gone:
            del self.objects[ref]
        else:
            self.objects[ref] = body
        if self.watcher:
            self._notify(self.watcher, ref, body, is_gone)
        return version

    def _notify(self, watcher: Manager, ref: Ref, body: Body, gone: bool) -> None:
        if gone:
            asyncio.get_running_loop().call_soon(watcher.deleted, ref.uid, body)
        else:
            asyncio.get_running_loop().call_soon(watcher.changed, ref.kind, body)

    def _current(self, ref: Ref, version: int | None = None) -> Body:
        if ref not in self.objects:
            raise Gone(ref)
        if version not in (None, version_of(self.objects[ref]["metadata"])):
            raise Conflict(ref, self.objects[ref])
        return self.objects[ref]

    async def current(self, ref: Ref) -> Body:
        return self._current(ref)

    async def write_status(self, ref: Ref, version: int, status: Body) -> int:
        return self.store(ref, self._current(ref, version) | {"status": status})

    async def write_finalizers(self, ref: Ref, version: int, finalizers: list[str]) -> int:
        body = self._current(ref, version)
        return self.store(ref, body | {"metadata": body["metadata"] | {"finalizers": finalizers}})

    async def delete(self, ref: Ref, generation: int) -> None:
        if self._current(ref)["metadata"]["generation"] == generation:
            self.begin_deletion(ref)

    def begin_deletion(self, ref: Ref) -> None:
        body = self._current(ref)
        if "deletionTimestamp" not in (meta := body["metadata"]):
            marks = {"deletionTimestamp": timestamp(self._clock.now()), "generation": meta["generation"] + 1}
            self.store(ref, body | {"metadata": meta | marks})

    async def read_secret(self, namespace: str, name: str) -> Data | None:
        return self.secrets.get((namespace, name))

    async def read_config_map(self, namespace: str, name: str) -> Data | None:
        return self.config_maps.get((namespace, name))

    async def config_map_version(self, namespace: str, name: str) -> int | None:
        data = self.config_maps.get((namespace, name))
        return data.version if data else None

    async def write_config_map(self, owner: Ref, name: str, values: dict[str, bytes]) -> int:
        data = self.config_maps[owner.namespace, name] = Data({}, values, next(self._versions))
        return data.version

    async def replace_config_map(
        self, owner: Ref, name: str, values: dict[str, bytes], version: int | None
    ) -> int | None:
        if await self.config_map_version(owner.namespace, name) != version:
            return None
        return await self.write_config_map(owner, name, values)

    async def delete_config_map(self, namespace: str, name: str) -> None:
        self.config_maps.pop((namespace, name), None)

    async def list_usage(self, namespace: str) -> list[Body]:
        return [body for (in_namespace, _), body in self.usages.items() if in_namespace == namespace]

    async def replace_usage(self, namespace: str, name: str, spec: Body, version: int | None) -> int | None:
        stored = self.usages.get((namespace, name))
        if (version_of(stored["metadata"]) if stored else None) != version:
            return None
        version = next(self._versions)
        self.usages[namespace, name] = {"metadata": {"name": name, "resourceVersion": str(version)}, "spec": spec}
        return version

    async def delete_usage(self, namespace: str, name: str) -> None:
        self.usages.pop((namespace, name), None)

    def event(self, ref: Ref, cause: Cause, warning: bool) -> None:
        self.events.append(Posted(ref, cause))
