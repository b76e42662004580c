"""Lists whole pools and jobs, a page at a time."""

from collections.abc import AsyncIterator

from poolkeeper.backends.kube_api import JSON
from poolkeeper.controller.cluster import Body
from poolkeeper.kube import paging
from poolkeeper.kube.cluster import collection_path
from poolkeeper.kube.connection import Connection

_PAGE = 100


def list_objects(
    connection: Connection, kind: str, namespace: str | None, selector: str | None = None
) -> AsyncIterator[Body]:
    """Without a namespace, it lists the objects of all namespaces."""
    query = {"labelSelector": selector} if selector else {}
    return paging.items(connection, collection_path(kind, namespace), query, JSON, _PAGE)
