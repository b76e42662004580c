"""`spec.storage` of an ElasticPool."""

import re
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field

from poolkeeper.api.model import Model, ObjectName, Rule

# The folder of a storage that poolkeeper keeps for itself.
OWN_FOLDER = ".poolkeeper"
# What a job's status calls the storage of a local pool that names none.
DEFAULT_STORAGE_NAME = "the default folder"
# POOL:path. As for scp, a slash before the colon makes it an ordinary path.
ON_POOL = re.compile(r"(?P<pool>[a-z0-9][a-z0-9.-]*):(?P<path>.*)", re.DOTALL)

_FOLDERS = r"(/[A-Za-z0-9_][A-Za-z0-9._=+@-]*)*/?"
_BUCKET = r"gs://[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]"
_CONTAINER = r"https://[a-z0-9]{3,24}\.blob\.core\.windows\.net/[a-z0-9-]{3,63}"
_URL = rf"^(({_BUCKET}|{_CONTAINER}){_FOLDERS}|file:///[^\x00-\x1f]+)$"
# Mount options are held to this pattern because root passes them to a shell.
_OPTION = r"^(--|-o )[a-z][a-z0-9_-]*(=[A-Za-z0-9_.,:/-]+)?$"
_NAMES_NO_FOLDER = "/[.][.](/|$)|^file:/+$"

Scheme = Literal["gs", "https", "file"]


class StorageAddress(NamedTuple):
    """The parts of a storage's URL."""

    scheme: Scheme
    # Azure's storage account. Empty for other schemes.
    account: str
    # Azure's container or Google's bucket. Empty for `file`.
    bucket: str
    # The folder in the bucket, with no slash at either end. Empty for the whole bucket. For `file`, an absolute path.
    folder: str

    @classmethod
    def of(cls, url: str) -> "StorageAddress":
        scheme, _, rest = url.rstrip("/").partition("://")
        if scheme == "file":
            return cls("file", "", "", rest)
        first, _, rest = rest.partition("/")
        if scheme == "gs":
            return cls("gs", "", first, rest)
        container, _, folder = rest.partition("/")
        return cls("https", first.split(".")[0], container, folder)

    def key(self, path: str) -> str:
        """The object name in the bucket for a path on the storage."""
        return f"{self.folder}/{path}" if self.folder else path


class Storage(Model):
    """The bucket, container, folder or PersistentVolumeClaim that all of a pool's tasks share."""

    rules: ClassVar = [
        Rule(
            f"!has(self.url) || !self.url.matches('{_NAMES_NO_FOLDER}')",
            "the path must name a folder, without ..",
            "url",
            lambda storage: not storage.url or not re.search(_NAMES_NO_FOLDER, storage.url),
        )
    ]

    url: Annotated[str, Field(max_length=512, pattern=_URL)] | None = None
    """Where the storage is: gs://BUCKET/FOLDER on Google, https://ACCOUNT.blob.core.windows.net/CONTAINER/FOLDER on
    Azure, or file:///FOLDER on a local pool. With `persistentVolumeClaim`: the bucket or container behind the claim, if
    any."""
    persistent_volume_claim: ObjectName | None = None
    """On a kubernetes pool: a PersistentVolumeClaim that all of the pool's pods can mount at once."""
    credentials_secret: ObjectName | None = None
    """Azure: a Secret labelled for tasks, with `accountKey` or `sasToken`; if omitted, the pool's managed identity is
    used. Google: a Secret with `key.json`, for `poolkeeper cp`; if omitted, the pool's own credentials are used. With
    `persistentVolumeClaim`: either kind of Secret, with which `poolkeeper cp` goes straight to `url`."""
    mount_options: Annotated[list[Annotated[str, Field(max_length=200, pattern=_OPTION)]], Field(max_length=32)] = []
    """Options for blobfuse or gcsfuse, one in each entry. Each replaces the default of the same name. The defaults turn
    the caches off, so that a task sees every change."""

    def url_of(self, path: str) -> str:
        return f"{(self.url or '').rstrip('/')}/{path}"

    def has_scheme(self, scheme: str) -> bool:
        return (self.url or "").startswith(f"{scheme}:")

    @property
    def address(self) -> StorageAddress:
        """The parts of `url`, which must be set. Only a kubernetes pool's storage may lack a URL."""
        assert self.url
        return StorageAddress.of(self.url)
