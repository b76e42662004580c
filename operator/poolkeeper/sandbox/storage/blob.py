"""Emulates Azure Blob Storage for one account, `mystore`, at /mystore/CONTAINER/BLOB."""

import asyncio
import base64
import hmac
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, urlencode
from xml.etree.ElementTree import Element

from aiohttp import web

from poolkeeper.sandbox.certificates import Certificate
from poolkeeper.sandbox.storage.objects import StoredObject, common_prefix
from poolkeeper.sandbox.storage.server import StorageServer, download
from poolkeeper.sandbox.storage.wire import StorageError, element, xml_body, xml_response

_PAGE = 5000
_FOLDER_METADATA = {"x-ms-meta-hdi_isfolder": "true"}
# The answers to one deletion in a batch. The batch as a whole succeeds either way.
_DELETED = "HTTP/1.1 202 Accepted"
_NOT_FOUND = "HTTP/1.1 404 The specified blob does not exist.\r\nx-ms-error-code: BlobNotFound"
_SIGNED_HEADERS = (
    *("Content-Encoding", "Content-Language", "Content-Length", "Content-MD5", "Content-Type", "Date"),
    *("If-Modified-Since", "If-Match", "If-None-Match", "If-Unmodified-Since", "Range"),
)


class BlobStorage(StorageServer):
    """A Blob Storage server that accepts a shared key, a SAS token or a bearer token."""

    account_name = "mystore"
    _metadata_prefix = "x-ms-meta-"

    def __init__(self, root: Path, certificate: Certificate, accepts_token: Callable[[str], bool]) -> None:
        super().__init__(root, certificate)
        self._accepts_token = accepts_token
        self.account_key = base64.b64encode(secrets.token_bytes(64)).decode()

    def sas_token(self, container: str, permissions: str = "rwl") -> str:
        """Return a SAS token that never expires. It is signed in the emulator's own way, not in Azure's."""
        return urlencode({"sr": "c", "sp": permissions, "sig": self._sign(f"{container}\n{permissions}")})

    def _sign(self, text: str) -> str:
        return base64.b64encode(hmac.digest(base64.b64decode(self.account_key), text.encode(), "sha256")).decode()

    def _shared_key(self, request: web.Request) -> str:
        headers = sorted((header.lower(), value) for header, value in request.headers.items())
        standard = {header: request.headers.get(header, "") for header in _SIGNED_HEADERS}
        if standard["Content-Length"] == "0":
            standard["Content-Length"] = ""
        lines = [
            request.method,
            *standard.values(),
            *(f"{header}:{value}" for header, value in headers if header.startswith("x-ms-")),
            f"/{self.account_name}{request.raw_path.partition('?')[0]}",
            *(f"{parameter}:{value}" for parameter, value in sorted(request.query.items())),
        ]
        signature = self._sign("\n".join(lines))
        return f"{self.account_name}:{signature}"

    def _authorize(self, request: web.Request, container: str, permission: str) -> None:
        scheme, _, credential = request.headers.get("Authorization", "").partition(" ")
        if scheme == "Bearer":
            is_authenticated = self._accepts_token(credential)
        elif scheme == "SharedKey":
            is_authenticated = credential == self._shared_key(request)
        else:
            permissions = request.query.get("sp", "")
            is_authenticated = request.query.get("sig") == self._sign(f"{container}\n{permissions}")
            if is_authenticated and permission not in permissions:
                raise StorageError(403, "AuthorizationPermissionMismatch")
        if not is_authenticated:
            raise StorageError(403, "AuthenticationFailed")

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        account, _, rest = unquote(request.rel_url.raw_path).removeprefix("/").partition("/")
        container, _, name = rest.partition("/")
        if account != self.account_name:
            raise StorageError(403, "AuthenticationFailed")
        if request.method == "GET" and request.query.get("comp") == "list":
            self._authorize(request, container, "l")
            return await self._list(request, container)
        if request.method in ("GET", "HEAD"):
            self._authorize(request, container, "r")
            if not (stored := self._buckets.find(container, name)):
                raise StorageError(404, "BlobNotFound")
            metadata = _FOLDER_METADATA if stored.is_folder else self._buckets.metadata(stored)
            return await download(request, stored, {**self._object_headers(stored), **metadata})
        if request.method == "PUT":
            self._authorize(request, container, "w")
            return await self._put(request, container, name)
        if request.method == "POST" and request.query.get("comp") == "batch":
            self._authorize(request, container, "d")
            return self._delete_batch(container, await request.text())
        raise StorageError(405, "UnsupportedHttpVerb")

    def _delete_batch(self, container: str, requests: str) -> web.Response:
        paths = re.findall(rf"^DELETE \S*?/{re.escape(container)}/([^\s?]+)", requests, re.MULTILINE)
        answers = []
        for number, path in enumerate(paths):
            answer = _DELETED if self._buckets.delete(container, unquote(path)) else _NOT_FOUND
            headers = f"Content-Type: application/http\r\nContent-ID: {number}"
            answers.append(f"--answers\r\n{headers}\r\n\r\n{answer}\r\n\r\n")
        content_type = {"Content-Type": "multipart/mixed; boundary=answers"}
        return web.Response(status=202, body="".join([*answers, "--answers--"]).encode(), headers=content_type)

    async def _list(self, request: web.Request, container: str) -> web.Response:
        prefix = request.query.get("prefix", "")
        marker = request.query.get("marker", "")
        page = await asyncio.to_thread(self._buckets.page, container, prefix, marker, _PAGE)
        # blobfuse names a folder's marker without the slash.
        wanted = [stored for stored in page if stored.name.rstrip("/").startswith(prefix)]
        delimiter = request.query.get("delimiter", "")
        prefixes = {stored.name: common_prefix(stored.name.rstrip("/"), prefix, delimiter) for stored in wanted}
        new_prefixes = set(filter(None, prefixes.values())) - {common_prefix(marker.rstrip("/"), prefix, delimiter)}
        shown = (self._blob(stored) for stored in wanted if not prefixes[stored.name])
        blobs = await asyncio.to_thread(element, "Blobs", shown)
        blobs.extend(element("BlobPrefix", Name=name) for name in sorted(new_prefixes))
        next_page = {"NextMarker": page[-1].name} if len(page) == _PAGE else {}
        return xml_response(element("EnumerationResults", [blobs], Prefix=prefix, **next_page))

    async def _put(self, request: web.Request, container: str, name: str) -> web.Response:
        upload = f"{container}/{name}"
        content = request.content.iter_any()
        if request.query.get("comp") == "block":
            await self._buckets.put_part(upload, request.query.get("blockid", ""), content)
            return web.Response(status=201)
        if request.query.get("comp") == "blocklist":
            blocks = [block.text or "" for block in await xml_body(request)]
            stored = await asyncio.to_thread(
                self._buckets.join, container, name, upload, blocks, self._metadata_in(request)
            )
        else:
            stored = await self._buckets.put(container, name, content, self._metadata_in(request))
        return web.Response(status=201, headers=await asyncio.to_thread(self._object_headers, stored))

    def _e_tag(self, stored: StoredObject) -> str:
        return f"0x{stored.generation}{stored.content_hash.upper()}"

    def _blob(self, stored: StoredObject) -> Element:
        properties = {
            "Last-Modified": self._object_headers(stored)["Last-Modified"],
            "Etag": self._e_tag(stored),
            "Content-Length": stored.size,
            "Content-Type": "application/octet-stream",
        }
        return element("Blob", [element("Properties", **properties)], Name=stored.name.rstrip("/"))
