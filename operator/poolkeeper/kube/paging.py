"""Lists objects in pages. An object can be a megabyte, which the server may have to decode even for its metadata."""

from collections.abc import AsyncIterator

from poolkeeper.controller.cluster import Body
from poolkeeper.kube.connection import ApiTimeout, Connection

_SMALLEST_PAGE = 4
_SHRINK_BY = 5


async def items(
    connection: Connection, path: str, query: dict[str, str], accept: str, limit: int
) -> AsyncIterator[Body]:
    """`limit` is the size of a page. Pages get smaller each time that one times out."""
    while True:
        try:
            page = await connection.request("GET", path, query=query | {"limit": str(limit)}, accept=accept)
        except ApiTimeout:
            if limit <= _SMALLEST_PAGE:
                raise
            limit //= _SHRINK_BY
            continue
        for item in page["items"] or ():
            yield item
        if not page["metadata"].get("continue"):
            return
        query = query | {"continue": page["metadata"]["continue"]}
