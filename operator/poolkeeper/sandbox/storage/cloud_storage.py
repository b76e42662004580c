"""Cloud Storage's XML API, at /BUCKET/OBJECT."""

import asyncio
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from aiohttp import web

from poolkeeper.sandbox.certificates import Certificate
from poolkeeper.sandbox.storage.objects import StoredObject, common_prefix
from poolkeeper.sandbox.storage.server import StorageServer, download
from poolkeeper.sandbox.storage.wire import StorageError, element, xml_body, xml_response

_PAGE = 1000


class CloudStorage(StorageServer):
    """A Cloud Storage server that lists, reads, writes and deletes objects, and takes multipart uploads."""

    _metadata_prefix = "x-goog-meta-"

    def __init__(self, root: Path, certificate: Certificate, accepts_authorization: Callable[[str], bool]) -> None:
        super().__init__(root, certificate)
        self._accepts_authorization = accepts_authorization
        # The metadata of each multipart upload that is neither completed nor aborted, by upload id.
        self.open_uploads: dict[str, dict[str, str]] = {}

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        if not self._accepts_authorization(request.headers.get("Authorization", "")):
            raise StorageError(401, "AuthenticationRequired")
        bucket, _, name = unquote(request.rel_url.raw_path).removeprefix("/").partition("/")
        if request.method == "GET" and not name:
            return await self._list(request, bucket)
        if request.method in ("GET", "HEAD"):
            stored = self._buckets.find(bucket, name)
            if not stored or stored.is_folder:
                raise StorageError(404, "NoSuchKey")
            return await download(request, stored, {**self._object_headers(stored), **self._buckets.metadata(stored)})
        if "uploadId" in request.query:
            return await self._continue_upload(request, bucket, name)
        if request.method == "POST" and "uploads" in request.query:
            upload = uuid.uuid4().hex
            self.open_uploads[upload] = self._metadata_in(request)
            return xml_response(element("InitiateMultipartUploadResult", UploadId=upload))
        if request.method == "PUT":
            stored = await self._buckets.put(bucket, name, request.content.iter_any(), self._metadata_in(request))
            return web.Response(headers=self._object_headers(stored))
        if request.method == "DELETE":
            if not self._buckets.delete(bucket, name):
                raise StorageError(404, "NoSuchKey")
            return web.Response(status=204)
        raise StorageError(405, "MethodNotAllowed")

    async def _list(self, request: web.Request, bucket: str) -> web.Response:
        prefix = request.query.get("prefix", "")
        after = request.query.get("continuation-token", "")
        page = await asyncio.to_thread(self._buckets.page, bucket, prefix, after, _PAGE)
        next_page = {"NextContinuationToken": page[-1].name} if len(page) == _PAGE else {}
        delimiter = request.query.get("delimiter", "")
        prefixes = {stored.name: common_prefix(stored.name, prefix, delimiter) for stored in page}
        new_prefixes = set(filter(None, prefixes.values())) - {common_prefix(after, prefix, delimiter)}
        shown = (self._contents(stored) for stored in page if not prefixes[stored.name])
        listing = await asyncio.to_thread(element, "ListBucketResult", shown, **next_page)
        listing.extend(element("CommonPrefixes", Prefix=name) for name in sorted(new_prefixes))
        return xml_response(listing)

    async def _continue_upload(self, request: web.Request, bucket: str, name: str) -> web.Response:
        upload = request.query["uploadId"]
        if upload not in self.open_uploads:
            raise StorageError(404, "NoSuchUpload")
        if request.method == "PUT":
            part = request.query.get("partNumber", "")
            await self._buckets.put_part(upload, part, request.content.iter_any())
            return web.Response(headers={"ETag": f'"{upload}-{part}"'})
        metadata = self.open_uploads.pop(upload)
        if request.method == "DELETE":
            self._buckets.abort(upload)
            return web.Response(status=204)
        parts = [number.text or "" for number in (await xml_body(request)).iterfind("{*}Part/{*}PartNumber")]
        stored = await asyncio.to_thread(self._buckets.join, bucket, name, upload, parts, metadata)
        e_tag = await asyncio.to_thread(self._e_tag, stored)
        return xml_response(element("CompleteMultipartUploadResult", ETag=f'"{e_tag}"'))

    def _e_tag(self, stored: StoredObject) -> str:
        """In the XML API an ETag is a hash of the bytes, so an upload that changes only metadata keeps the ETag."""
        return stored.content_hash

    def _contents(self, stored: StoredObject) -> Element:
        modified = datetime.fromtimestamp(stored.status.st_mtime, UTC).isoformat(timespec="milliseconds")
        e_tag = f'"{self._e_tag(stored)}"'
        return element("Contents", Key=stored.name, Size=stored.size, LastModified=modified, ETag=e_tag)
