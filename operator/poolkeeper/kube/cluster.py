"""Reads and writes objects. Every write names the uid, so it can't reach a namesake."""

import base64
import contextlib
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause
from poolkeeper.kube.connection import Connection, Refused
from poolkeeper.kube.events import Events
from poolkeeper.reconcile.cluster import Body, Data, Gone, Ref

_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
_METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_PAGE = "500"


def collection_path(kind: str, namespace: str | None) -> str:
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"/apis/{names.API_VERSION}{scope}/{names.PLURALS[kind]}"


def _path(ref: Ref) -> str:
    return f"{collection_path(ref.kind, ref.namespace)}/{ref.name}"


class KubeCluster:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.events = Events(connection)

    async def list_metadata(self, kind: str, namespace: str | None) -> AsyncIterator[Body]:
        query = {"limit": _PAGE}
        while True:
            path = collection_path(kind, namespace)
            page = await self._connection.request("GET", path, query=query, accept=_METADATA_LIST)
            for item in page["items"] or ():
                yield item["metadata"]
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def read(self, kind: str, namespace: str, name: str) -> Body | None:
        namespace, name = quote(namespace, safe=""), quote(name, safe="")
        return await self._get(f"{collection_path(kind, namespace)}/{name}")

    async def _get(self, path: str) -> Body | None:
        try:
            body: Body = await self._connection.request("GET", path)
        except Refused as refusal:
            if refusal.status == 404:
                return None
            raise
        return body

    async def _current_metadata(self, ref: Ref) -> Body:
        body = await self._get(_path(ref))
        if body is None or body["metadata"]["uid"] != ref.uid:
            raise Gone(ref)
        metadata: Body = body["metadata"]
        return metadata

    async def _patch(self, ref: Ref, subresource: str, *operations: Body) -> None:
        patch = [{"op": "test", "path": "/metadata/uid", "value": ref.uid}, *operations]
        path = _path(ref) + subresource
        await self._connection.request(
            "PATCH", path, patch, content_type="application/json-patch+json", accept=_METADATA
        )

    async def write_status(self, ref: Ref, status: Body) -> None:
        try:
            await self._patch(ref, "/status", {"op": "add", "path": "/status", "value": status})
        except Refused:
            await self._current_metadata(ref)
            raise

    async def set_finalizer(self, ref: Ref, known: list[str], present: bool) -> list[str]:
        try:
            return await self._replace_finalizers(ref, known, present)
        except Refused:
            meta = await self._current_metadata(ref)
        finalizers: list[str] = meta.get("finalizers", [])
        if (names.FINALIZER in finalizers) == present:
            return finalizers
        if present and "deletionTimestamp" in meta:
            raise Gone(ref)
        return await self._replace_finalizers(ref, finalizers, present)

    async def _replace_finalizers(self, ref: Ref, known: list[str], present: bool) -> list[str]:
        wanted = [name for name in known if name != names.FINALIZER] + [names.FINALIZER] * present
        path = "/metadata/finalizers"
        await self._patch(
            ref, "", {"op": "test", "path": path, "value": known or None}, {"op": "add", "path": path, "value": wanted}
        )
        return wanted

    async def delete(self, ref: Ref, generation: int) -> None:
        meta = await self._current_metadata(ref)
        if meta["generation"] == generation:
            preconditions = {"uid": ref.uid, "resourceVersion": meta["resourceVersion"]}
            await self._connection.request("DELETE", _path(ref), {"preconditions": preconditions})

    async def read_secret(self, namespace: str, name: str) -> Data | None:
        body = await self._get(f"/api/v1/namespaces/{namespace}/secrets/{name}")
        return Data(body["metadata"].get("labels", {}), _decoded(body.get("data"))) if body else None

    async def read_config_map(self, namespace: str, name: str) -> Data | None:
        body = await self._get(f"/api/v1/namespaces/{namespace}/configmaps/{name}")
        if body is None:
            return None
        texts = {key: text.encode() for key, text in body.get("data", {}).items()}
        return Data(body["metadata"].get("labels", {}), texts | _decoded(body.get("binaryData")))

    async def write_config_map(self, owner: Ref, name: str, values: dict[str, bytes]) -> None:
        reference = {"apiVersion": names.API_VERSION, "kind": owner.kind, "name": owner.name, "uid": owner.uid}
        body = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name, "labels": {names.JOB_UID_LABEL: owner.uid}, "ownerReferences": [reference]},
            "binaryData": {key: base64.b64encode(value).decode() for key, value in values.items()},
        }
        collection = f"/api/v1/namespaces/{owner.namespace}/configmaps"
        try:
            await self._connection.request("PUT", f"{collection}/{name}", body, accept=_METADATA)
        except Refused as refusal:
            if refusal.status != 404:
                raise
            await self._connection.request("POST", collection, body, accept=_METADATA)

    async def delete_config_map(self, namespace: str, name: str) -> None:
        with contextlib.suppress(Refused):
            await self._connection.request("DELETE", f"/api/v1/namespaces/{namespace}/configmaps/{name}")

    def event(self, ref: Ref, cause: Cause, warning: bool) -> None:
        self.events.post(ref, cause, warning)


def _decoded(data: dict[str, Any] | None) -> dict[str, bytes]:
    return {key: base64.b64decode(value) for key, value in (data or {}).items()}
