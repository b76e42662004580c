"""A job's own copies of its sheet and files. The first good read is copied, so later edits can't change its tasks."""

import asyncio
import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar, TypeVarTuple

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.job import ItemsFrom
from poolkeeper.controller.cluster import Cluster, Data, Ref
from poolkeeper.jobs import files, output_folders
from poolkeeper.jobs.items import Items
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.ledger import Ledger, PinnedFiles
from poolkeeper.jobs.reruns import sheet_options
from poolkeeper.jobs.sheet_changes import PinnedSheet
from poolkeeper.jobs.sheets import read_sheet, refuse_ambiguity

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
_SHEET_KEY = "items"
# Sheets are parsed one at a time: more threads would take more memory, and starve the event loop.
_PARSER = ThreadPoolExecutor(max_workers=1, thread_name_prefix="sheets")


class Sheet(NamedTuple):
    """A sheet's bytes and parsed items, and whether they were read from the job's own copy."""

    content: bytes
    items: Items
    is_copied: bool

    @property
    def as_pinned(self) -> PinnedSheet:
        return PinnedSheet(len(self.items.items), sheet_digest(self.content), self.items.notices)


class FileSet(NamedTuple):
    """A job's files, by ConfigMap key and by path, and whether they were read from the job's own copy."""

    keys: dict[str, bytes]
    by_path: dict[str, bytes]
    is_copied: bool


async def aside(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Run `work` in the parser's thread. Work on a whole sheet can take seconds."""
    return await asyncio.get_running_loop().run_in_executor(_PARSER, work, *arguments)


def sheet_name(job_uid: str, rerun: int) -> str:
    return f"poolkeeper-{job_uid}-items" + (f"-{rerun}" if rerun else "")


def upstream_sheet_name(job_uid: str, digest: str) -> str:
    return f"poolkeeper-{job_uid}-items-{digest[:12]}"


def _pinned_sheet_name(ledger: Ledger) -> str:
    if ledger.sheet_is_upstreams:
        return upstream_sheet_name(ledger.uid, ledger.sheet_digest)
    return sheet_name(ledger.uid, ledger.sheet_rerun)


def files_name(job_uid: str, rerun: int) -> str:
    return f"poolkeeper-{job_uid}-files-{rerun}"


def copy_names(ledger: Ledger) -> Iterator[str]:
    if ledger.sheet_digest:
        yield _pinned_sheet_name(ledger)
    if ledger.files:
        yield files_name(ledger.uid, ledger.files.rerun)


def sheet_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def missing(kind: str, name: str, key: str, data: Data | None) -> Problem:
    if data is None:
        return Problem(Reason.INPUT_NOT_FOUND, f"{kind} {name} does not exist in this namespace; create it")
    return Problem(Reason.INPUT_NOT_FOUND, f"{kind} {name} has no key {key}, only: {', '.join(data.values)}")


def _digest_mismatch(what: str, source: str, copy: str) -> Problem:
    advice = f"restore ConfigMap {source} as it was, and delete {copy} if it exists"
    return Problem(Reason.INPUT_NOT_FOUND, f"{what} that the job started with; {advice}")


async def parse_sheet(content: bytes, ledger: Ledger, source: ItemsFrom) -> Items:
    return await aside(read_sheet, content, sheet_options(ledger, source))


async def read_sheet_of(
    cluster: Cluster, namespace: str, ledger: Ledger, source: ItemsFrom, copy: str, digest: str = ""
) -> Sheet:
    """Read the sheet from the ConfigMap `copy` if that exists, and else from the source.

    If `digest` is given, the sheet must have that digest.
    """
    key = source.config_map_key_ref
    copied = await cluster.read_config_map(namespace, copy)
    content = copied.values.get(_SHEET_KEY) if copied else None
    if not content:
        original = await cluster.read_config_map(namespace, key.name)
        if original is None or key.key not in original.values:
            raise missing("ConfigMap", key.name, key.key, original)
        content = original.values[key.key]
    if digest not in ("", sheet_digest(content)):
        raise _digest_mismatch("the sheet is not the one", key.name, copy)
    return Sheet(content, await parse_sheet(content, ledger, source), copied is not None)


async def read_files_of(cluster: Cluster, namespace: str, source: str, copy: str, digest: str = "") -> FileSet:
    copied = await cluster.read_config_map(namespace, copy)
    data = copied or await cluster.read_config_map(namespace, source)
    if data is None:
        raise missing("ConfigMap", source, "", None)
    if digest not in ("", files.digest_of(data.values)):
        raise _digest_mismatch("the files are not those", source, copy)
    return FileSet(data.values, await aside(files.read_files, data.values), copied is not None)


async def copy_sheet(cluster: Cluster, owner: Ref, copy: str, sheet: Sheet) -> None:
    if not sheet.is_copied:
        await cluster.write_config_map(owner, copy, {_SHEET_KEY: sheet.content})


async def copy_files(cluster: Cluster, owner: Ref, copy: str, found: FileSet) -> None:
    if not found.is_copied:
        await cluster.write_config_map(owner, copy, found.keys)


async def pinned_sheet(cluster: Cluster, namespace: str, ledger: Ledger, source: ItemsFrom) -> Sheet:
    copy = _pinned_sheet_name(ledger)
    return await read_sheet_of(cluster, namespace, ledger, source, copy, ledger.sheet_digest)


async def pin_sheet(cluster: Cluster, ref: Ref, job: Job, source: ItemsFrom) -> Items:
    sheet = await pinned_sheet(cluster, ref.namespace, job.ledger, source)
    if not job.ledger.sheet_digest:
        refuse_ambiguity(sheet.items)
    await aside(output_folders.check, job.spec, sheet.items)
    await copy_sheet(cluster, ref, _pinned_sheet_name(job.ledger), sheet)
    if not job.ledger.sheet_digest:
        job.pin_sheet(sheet.as_pinned)
    return sheet.items


async def pin_files(cluster: Cluster, ref: Ref, job: Job, source: str) -> dict[str, bytes]:
    """Returns the job's files by path. A rerun may name another ConfigMap, which is then pinned in place of the old."""
    old = job.ledger.files
    pinned = old if old and old.config_map == source else None
    rerun = pinned.rerun if pinned else job.ledger.rerun
    copy = files_name(job.ref.uid, rerun)
    found = await read_files_of(cluster, ref.namespace, source, copy, pinned.digest if pinned else "")
    await copy_files(cluster, ref, copy, found)
    if pinned is None:
        job.pin_files(PinnedFiles(source, files.digest_of(found.keys), rerun))
    return found.by_path
