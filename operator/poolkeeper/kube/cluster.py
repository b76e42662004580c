"""Reads and writes objects. Every write names a version, so it can't reach a namesake or undo a later write."""

import base64
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause
from poolkeeper.backends import kube_api
from poolkeeper.backends.kube_api import CONFLICT, METADATA, METADATA_LIST, NOT_FOUND, ApiError, read_if_there
from poolkeeper.clock import Clock
from poolkeeper.controller.cluster import Body, Conflict, Data, Gone, Ref, version_of
from poolkeeper.kube import paging
from poolkeeper.kube.connection import Connection
from poolkeeper.kube.events import Events

_METADATA_PAGE = 500
_USAGE_PAGE = 12


def collection_path(kind: str, namespace: str | None) -> str:
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"/apis/{names.API_VERSION}{scope}/{names.PLURALS[kind]}"


def _path(ref: Ref) -> str:
    return f"{collection_path(ref.kind, ref.namespace)}/{ref.name}"


class KubeCluster:
    """Implements the controller's `Cluster` protocol with requests to the API server."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.events = Events(connection, Clock())

    async def list_metadata(self, kind: str, namespace: str | None) -> AsyncIterator[Body]:
        path = collection_path(kind, namespace)
        async for item in paging.items(self._connection, path, {}, METADATA_LIST, _METADATA_PAGE):
            yield item["metadata"]

    async def read(self, kind: str, namespace: str, name: str) -> Body | None:
        namespace = quote(namespace, safe="")
        name = quote(name, safe="")
        return await read_if_there(self._connection, f"{collection_path(kind, namespace)}/{name}")

    async def current(self, ref: Ref) -> Body:
        try:
            body: Body = await self._connection.request("GET", _path(ref))
        except ApiError as error:
            # A server that is starting, or a proxy, may answer 404 for the whole kind. That mustn't start a clean-up.
            if error.status == 404 and f'"{ref.name}" not found' in str(error):
                raise Gone(ref) from None
            raise
        if body["metadata"]["uid"] != ref.uid:
            raise Gone(ref)
        return body

    async def _replace(self, ref: Ref, version: int, subresource: str, field: str, value: object) -> int:
        patch = [
            {"op": "test", "path": "/metadata/resourceVersion", "value": str(version)},
            {"op": "add", "path": field, "value": value},
        ]
        try:
            written = await self._connection.request(
                "PATCH", _path(ref) + subresource, patch, content_type="application/json-patch+json", accept=METADATA
            )
        except ApiError:
            current = await self.current(ref)
            if version_of(current["metadata"]) != version:
                raise Conflict(ref, current) from None
            raise
        return version_of(written["metadata"])

    async def write_status(self, ref: Ref, version: int, status: Body) -> int:
        return await self._replace(ref, version, "/status", "/status", status)

    async def write_finalizers(self, ref: Ref, version: int, finalizers: list[str]) -> int:
        return await self._replace(ref, version, "", "/metadata/finalizers", finalizers)

    async def delete(self, ref: Ref, generation: int) -> None:
        meta = (await self.current(ref))["metadata"]
        if meta["generation"] == generation:
            preconditions = {"uid": ref.uid, "resourceVersion": meta["resourceVersion"]}
            await self._connection.request("DELETE", _path(ref), {"preconditions": preconditions})

    async def read_secret(self, namespace: str, name: str) -> Data | None:
        body = await read_if_there(self._connection, f"/api/v1/namespaces/{namespace}/secrets/{name}")
        return Data(body["metadata"].get("labels", {}), _decoded(body.get("data"))) if body else None

    async def read_config_map(self, namespace: str, name: str) -> Data | None:
        body = await read_if_there(self._connection, kube_api.config_map_path(namespace, name))
        if body is None:
            return None
        texts = {key: text.encode() for key, text in body.get("data", {}).items()}
        meta = body["metadata"]
        return Data(meta.get("labels", {}), texts | _decoded(body.get("binaryData")), version_of(meta))

    async def config_map_version(self, namespace: str, name: str) -> int | None:
        body = await read_if_there(self._connection, kube_api.config_map_path(namespace, name), accept=METADATA)
        return version_of(body["metadata"]) if body else None

    async def write_config_map(self, owner: Ref, name: str, values: dict[str, bytes]) -> int:
        content = _as_content(values)
        job = kube_api.job_as_owner(owner.name, owner.uid)
        return version_of(await kube_api.write_config_map(self._connection, owner.namespace, name, job, content))

    async def replace_config_map(
        self, owner: Ref, name: str, values: dict[str, bytes], version: int | None
    ) -> int | None:
        body = kube_api.job_config_map(name, kube_api.job_as_owner(owner.name, owner.uid), _as_content(values))
        return await self._create_or_replace(kube_api.config_map_path(owner.namespace), body, version)

    async def list_usage(self, namespace: str) -> list[Body]:
        path = collection_path(names.USAGE_KIND, namespace)
        return [body async for body in paging.items(self._connection, path, {}, kube_api.JSON, _USAGE_PAGE)]

    async def replace_usage(self, namespace: str, name: str, spec: Body, version: int | None) -> int | None:
        body = {"apiVersion": names.API_VERSION, "kind": names.USAGE_KIND, "metadata": {"name": name}, "spec": spec}
        return await self._create_or_replace(collection_path(names.USAGE_KIND, namespace), body, version)

    async def delete_usage(self, namespace: str, name: str) -> None:
        await self._connection.request("DELETE", f"{collection_path(names.USAGE_KIND, namespace)}/{name}")

    async def _create_or_replace(self, collection: str, body: Body, version: int | None) -> int | None:
        if version is None:
            method = "POST"
            path = collection
        else:
            method = "PUT"
            path = f"{collection}/{body['metadata']['name']}"
            body["metadata"]["resourceVersion"] = str(version)
        try:
            written = await self._connection.request(method, path, body, accept=METADATA)
        except ApiError as error:
            if error.status == CONFLICT or (error.status == NOT_FOUND and version is not None):
                return None
            raise
        return version_of(written["metadata"])

    async def delete_config_map(self, namespace: str, name: str) -> None:
        await kube_api.delete_config_map(self._connection, namespace, name)

    def event(self, ref: Ref, cause: Cause, warning: bool) -> None:
        self.events.post(ref, cause, warning)


def _as_content(values: dict[str, bytes]) -> Body:
    return {"binaryData": {key: base64.b64encode(value).decode() for key, value in values.items()}}


def _decoded(data: dict[str, Any] | None) -> dict[str, bytes]:
    return {key: base64.b64decode(value) for key, value in (data or {}).items()}
