"""The newest records are in a job's status, where any reader of the job finds them. Older ones go to ConfigMaps."""

import base64
import contextlib
import itertools

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.controller.cluster import Cluster, Ref
from poolkeeper.jobs.records import Records

# Sizes are in characters of packed pages. Above the maximum, pages leave the status until it is down to the size that
# is kept.
_MAX_IN_STATUS = 112 * 1024
_KEPT_IN_STATUS = 96 * 1024
# If ConfigMaps can't be written, the oldest pages are dropped beyond this.
_MAX_WITHOUT_ARCHIVE = 160 * 1024
_MAX_PER_MOVE = 384 * 1024
# An archive that has this many bytes takes no more.
_FULL_ARCHIVE = 512 * 1024
MOST_ARCHIVES = 48


def archive_name(job_uid: str, number: int) -> str:
    return f"poolkeeper-{job_uid}-records-{number}"


def _size(records: Records) -> int:
    return sum(map(len, records.pages))


def _oldest(records: Records, characters: int) -> list[str]:
    """The oldest pages, as many as it takes to make up `characters`."""
    sizes = itertools.accumulate(map(len, records.pages), initial=0)
    return [page for page, before in zip(records.pages, sizes, strict=False) if before < characters]


async def archive_overflow(cluster: Cluster, owner: Ref, job_uid: str, records: Records) -> None:
    """Move the oldest pages to ConfigMaps. Never raises `Problem`, since the status must be written all the same."""
    with contextlib.suppress(Problem):
        while (size := _size(records)) > _MAX_IN_STATUS:
            pages = _oldest(records, min(size - _KEPT_IN_STATUS, _MAX_PER_MOVE))
            await _archive(cluster, owner, job_uid, records, pages)
    records.take_oldest(len(_oldest(records, _size(records) - _MAX_WITHOUT_ARCHIVE)))


async def _archive(cluster: Cluster, owner: Ref, job_uid: str, records: Records, pages: list[str]) -> None:
    """Each page is stored under its number, so doing this again after a kill changes nothing."""
    number = records.archives[-1] if records.archives else 0
    last = await cluster.read_config_map(owner.namespace, archive_name(job_uid, number))
    held = {}
    version = None
    if last:
        held = {key: page for key, page in last.values.items() if int(key) < records.first_page}
        version = last.version
    if sum(map(len, held.values())) >= _FULL_ARCHIVE:
        number += 1
        held = {}
        version = await cluster.config_map_version(owner.namespace, archive_name(job_uid, number))
    moved = {str(position): base64.b64decode(page) for position, page in enumerate(pages, records.first_page)}
    name = archive_name(job_uid, number)
    if await cluster.replace_config_map(owner, name, held | moved, version) is None:
        raise Problem(Reason.KUBERNETES_UNAVAILABLE, f"ConfigMap {name} changed while it was written")
    records.take_oldest(len(pages))
    if number not in records.archives:
        records.archives.append(number)
    if len(records.archives) > MOST_ARCHIVES:
        await cluster.delete_config_map(owner.namespace, archive_name(job_uid, records.archives.pop(0)))
