"""Turns the URLs that engines send into paths on the pools' storage."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, unquote

from poolkeeper.api.storage import OWN_FOLDER, StorageAddress
from poolkeeper.tes.request import TaskRefused

# Only in these schemes does % begin an escape. Engines write the others as the clouds' tools do, unescaped.
_ESCAPED_SCHEMES = ("file:", "https:")
_SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class StorageNames:
    """Knows every URL and path by which a client may name the storage's folder."""

    # Each ends with a slash. The first is the one to show.
    prefixes: tuple[str, ...]
    # On a local pool: the storage's folder, which a task's container has at the same path.
    local_folder: str | None = None

    @classmethod
    def of(cls, url: str | None, local_folder: str | None, mounts: Iterable[str]) -> Self:
        """`mounts` are the folders at which clients have mounted the storage."""
        prefixes = [local_folder] if local_folder else []
        if url and not local_folder:
            prefixes.append(url)
            address = StorageAddress.of(url)
            if address.scheme == "https":
                inside = f"{address.bucket}/{address.folder}"
                prefixes += [f"az://{address.account}/{inside}", f"az://{inside}"]
        prefixes += mounts
        return cls(tuple(dict.fromkeys(f"{prefix.rstrip('/')}/" for prefix in prefixes)), local_folder)

    @property
    def urls(self) -> list[str]:
        return [f"file://{quote(prefix)}" if prefix.startswith("/") else prefix for prefix in self.prefixes]

    def path_of(self, url: str) -> str:
        """The URL's path inside the storage, or "." for the storage's own folder."""
        plain = without_query(url)
        if plain.startswith(_ESCAPED_SCHEMES):
            plain = unquote(plain)
        plain = re.sub(r"^file:(//(localhost)?)?(?=/)", "", plain)
        prefix = max((prefix for prefix in self.prefixes if f"{plain}/".startswith(prefix)), key=len, default=None)
        if prefix is None:
            advice = "copy the file there with poolkeeper cp, and keep the engine's work folder there too"
            raise TaskRefused(f"{shown(url)} is outside the pool's storage, which is {self.prefixes[0]}; {advice}")
        parts = _checked_parts(plain[len(prefix) :], url)
        if parts[:1] == [OWN_FOLDER]:
            raise TaskRefused(f"{shown(url)} is in {OWN_FOLDER}, which poolkeeper keeps for itself; use another folder")
        return "/".join(parts) or "."


def container_path(path: str) -> str:
    """Returns a path in the task's container in its plain form."""
    parts = _checked_parts(path, path)
    if not (path.startswith("/") and parts):
        raise TaskRefused(f"the path {shown(path)} must start with a slash, and name something below it")
    return "/" + "/".join(parts)


def _checked_parts(path: str, as_sent: str) -> list[str]:
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise TaskRefused(f"{shown(as_sent)} climbs out of its folder; write it without ..")
    if "\n" in path or "\0" in path:
        raise TaskRefused(f"{shown(as_sent)} holds a line break or a null character; rename the file")
    return parts


def without_query(url: str) -> str:
    """The query of a web address may be a signature, which is secret."""
    return url.partition("?")[0] if url.startswith(("http:", "https:")) else url


def url_below(url: str, rest: str) -> str:
    """The URL of a file in the folder `url`. `rest` is empty, or starts with a slash."""
    if not rest:
        return url
    return url.rstrip("/") + (quote(rest) if url.startswith(_ESCAPED_SCHEMES) else rest)


def shown(url: str) -> str:
    """A URL or path for a message, without the parts of a URL that may be secret."""
    without_password = re.sub(r"://[^/@]*@", "://", url.partition("?")[0] if "://" in url else url)
    return repr(without_password[:_SHOWN_CHARACTERS])
