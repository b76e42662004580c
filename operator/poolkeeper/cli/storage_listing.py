"""Prints a folder of a pool's storage, for `poolkeeper ls`."""

import posixpath
from datetime import UTC, datetime

import click

from poolkeeper.api.storage import ON_POOL, OWN_FOLDER
from poolkeeper.cli.text import printable
from poolkeeper.client import Client, Problem
from poolkeeper.client.pool_storage import open_pool_storage
from poolkeeper.storage.store import Entry, Store, no_such_file, normal_path

# By name, with None for a folder.
_Listing = dict[str, Entry | None]


async def print_listing(client: Client, place: str, is_long: bool, recursive: bool) -> int:
    """Returns the exit status."""
    on_pool = ON_POOL.fullmatch(place)
    if not on_pool or on_pool["path"].startswith("//"):
        raise click.UsageError(f"name a pool's storage as POOL:path, or all of it as POOL:, unlike {place!r}")
    path = normal_path(on_pool["path"])
    problems: list[Problem] = []
    async with open_pool_storage(client.access, on_pool["pool"], problems.append) as store:
        listing = await _listing(store, path, recursive)
    size_width = max((len(str(entry.size)) for entry in listing.values() if entry), default=1)
    for name, entry in sorted(listing.items()):
        details = _details(entry, size_width) if is_long else ""
        click.echo(details + printable(name))
    for problem in problems:
        click.echo(printable(f"Error: {problem}"), err=True)
    return 1 if problems else 0


async def _listing(store: Store, path: str, recursive: bool) -> _Listing:
    if not await store.is_folder(path):
        if file := await store.entry(path):
            return {posixpath.basename(path): file}
        raise no_such_file(store.url(path))
    prefix = f"{path}/" if path else ""
    if recursive:
        files = store.list(path, without=None if path else OWN_FOLDER)
        return {file.path.removeprefix(prefix): file async for file in files}
    children = await store.children(path)
    listing: _Listing = {file.path.removeprefix(prefix): file for file in children.files}
    return listing | {f"{folder.removeprefix(prefix)}/": None for folder in children.folders - {OWN_FOLDER}}


def _details(entry: Entry | None, size_width: int) -> str:
    if entry is None:
        return f"{'-':>{size_width}}  {'-':<20}  "
    return f"{entry.size:>{size_width}}  {datetime.fromtimestamp(entry.modified, UTC):%Y-%m-%dT%H:%M:%SZ}  "
