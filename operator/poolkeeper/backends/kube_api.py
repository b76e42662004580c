"""The Kubernetes API, as far as a backend may reach it."""

import contextlib
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any, Protocol

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason

Json = dict[str, Any]

JSON = "application/json"
METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
BAD_REQUEST = 400
FORBIDDEN = 403
NOT_FOUND = 404
CONFLICT = 409
INVALID = 422
_PAGE_SIZE = "500"
_INVALID_OBJECT = re.compile(r'(?P<kind>\w+)\S* "(?P<name>[^"]*)" is invalid: \[?(?P<causes>.*?)\]?', re.DOTALL)
# For a broken rule of a CRD, the server puts the type of the value before the rule's own message.
_TYPE_OF_VALUE = re.compile(r'Invalid value: ("(object|string|integer|number|boolean|array|null)": )?')


class ApiError(Problem):
    """The Kubernetes API server answered a request with an error status."""

    def __init__(self, status: int, message: str) -> None:
        if status == INVALID and (refusal := _INVALID_OBJECT.fullmatch(message)):
            causes = _TYPE_OF_VALUE.sub("", refusal["causes"])
            super().__init__(Reason.INVALID_SPEC, f"{refusal['kind']} {refusal['name']} was not saved: {causes}")
        else:
            super().__init__(Reason.KUBERNETES_UNAVAILABLE, f"the Kubernetes API answered {status}: {message}")
        self.status = status
        self.said = message


class KubeApi(Protocol):
    """A client of the Kubernetes API. Calls raise `ApiError`, or another `Problem` if the server can't be reached."""

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: dict[str, str] | None = None,
        content_type: str = JSON,
        accept: str = JSON,
    ) -> Any: ...

    async def read_bytes(self, path: str, query: dict[str, str]) -> bytes: ...

    def watch(self, path: str, query: dict[str, str]) -> AsyncIterator[Json]:
        """Yield watch events until the server ends the watch, which it does after a while."""


@contextlib.contextmanager
def explaining_forbidden_read(what: str, resources: str, namespace: str) -> Iterator[None]:
    """Turn a 403 into a `Problem` that names the rights that the user should ask for."""
    try:
        yield
    except ApiError as error:
        if error.status != FORBIDDEN:
            raise
        message = f"you may not read {what}; you need the RBAC verb get on {resources} in namespace {namespace}"
        raise Problem(Reason.INVALID_CREDENTIALS, message) from None


async def read_if_there(api: KubeApi, path: str, accept: str = JSON) -> Json | None:
    try:
        body: Json = await api.request("GET", path, accept=accept)
    except ApiError as error:
        if error.status == NOT_FOUND:
            return None
        raise
    return body


async def pages(api: KubeApi, path: str, query: dict[str, str], accept: str = JSON) -> AsyncIterator[Json]:
    query = {"limit": _PAGE_SIZE} | query
    while True:
        page = await api.request("GET", path, query=query, accept=accept)
        yield page
        if not page["metadata"].get("continue"):
            return
        query["continue"] = page["metadata"]["continue"]


def job_as_owner(name: str, uid: str) -> Json:
    return {"apiVersion": names.API_VERSION, "kind": names.JOB_KIND, "name": name, "uid": uid}


def config_map_path(namespace: str, name: str = "") -> str:
    return f"/api/v1/namespaces/{namespace}/configmaps/{name}".rstrip("/")


def job_config_map(name: str, owner: Json, content: Json) -> Json:
    metadata = {"name": name, "labels": {names.JOB_UID_LABEL: owner["uid"]}, "ownerReferences": [owner]}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata} | content


async def write_config_map(api: KubeApi, namespace: str, name: str, owner: Json, content: Json) -> Json:
    """Create or replace a job's ConfigMap, and return its metadata. `content` holds its data or binaryData."""
    body = job_config_map(name, owner, content)
    try:
        written = await api.request("PUT", config_map_path(namespace, name), body, accept=METADATA)
    except ApiError as error:
        if error.status != NOT_FOUND:
            raise
        written = await api.request("POST", config_map_path(namespace), body, accept=METADATA)
    stored: Json = written["metadata"]
    return stored


async def delete_config_map(api: KubeApi, namespace: str, name: str) -> bool:
    """Return False if the ConfigMap doesn't exist, or may not be deleted."""
    try:
        await api.request("DELETE", config_map_path(namespace, name))
    except ApiError:
        return False
    return True
