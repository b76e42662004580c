"""What Blob Storage and Cloud Storage share: the HTTPS server, error responses and downloads."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from email.utils import formatdate
from pathlib import Path
from typing import Self

from aiohttp import web

from poolkeeper.sandbox.certificates import LOOPBACK, Certificate
from poolkeeper.sandbox.storage.objects import Buckets, StoredObject
from poolkeeper.sandbox.storage.wire import StorageError, element, xml_response

_CHUNK_BYTES = 2**20


class StorageServer(ABC):
    """The base of both storage emulators. It serves HTTPS on loopback, and turns errors into XML responses."""

    endpoint: str
    # The prefix of the headers that carry an object's metadata.
    _metadata_prefix: str

    def __init__(self, root: Path, certificate: Certificate) -> None:
        self._buckets = Buckets(root)
        self._certificate = certificate
        # The number of requests, by HTTP method.
        self.calls: Counter[str] = Counter()

    async def __aenter__(self) -> Self:
        application = web.Application(client_max_size=8 * 2**20)
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, 0, ssl_context=self._certificate.server_context()).start()
        [(_, port)] = self._runner.addresses
        self.endpoint = f"https://{LOOPBACK}:{port}"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        self.calls[request.method] += 1
        try:
            return await self._serve(request)
        except StorageError as error:
            return xml_response(element("Error", Code=error.code), error.status)

    @abstractmethod
    async def _serve(self, request: web.Request) -> web.StreamResponse: ...

    @abstractmethod
    def _e_tag(self, stored: StoredObject) -> str: ...

    def _object_headers(self, stored: StoredObject) -> dict[str, str]:
        return {"ETag": f'"{self._e_tag(stored)}"', "Last-Modified": formatdate(stored.status.st_mtime, usegmt=True)}

    def _metadata_in(self, request: web.Request) -> dict[str, str]:
        headers = {name.lower(): value for name, value in request.headers.items()}
        return {name: value for name, value in headers.items() if name.startswith(self._metadata_prefix)}


async def download(request: web.Request, stored: StoredObject, headers: Mapping[str, str]) -> web.StreamResponse:
    response = web.StreamResponse(headers=headers)
    if request.headers.get("If-Match") not in (None, response.headers["ETag"]):
        raise StorageError(412, "ConditionNotMet")
    start, end, _ = request.http_range.indices(stored.size)
    if "Range" in request.headers:
        if start >= stored.size:
            raise StorageError(416, "InvalidRange")
        response.set_status(206)
        response.headers["Content-Range"] = f"bytes {start}-{end - 1}/{stored.size}"
    response.content_length = end - start
    if request.method == "HEAD" or start == end:
        return response
    with stored.file.open("rb") as file:
        await response.prepare(request)
        file.seek(start)
        try:
            while chunk := await asyncio.to_thread(file.read, min(_CHUNK_BYTES, end - file.tell())):
                await response.write(chunk)
        except ConnectionError:
            response.force_close()
    return response
