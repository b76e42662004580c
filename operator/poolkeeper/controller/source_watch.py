"""Reports when the source of a job's sheet or files differs from the job's pinned copy.

The operator isn't allowed to watch ConfigMaps, so it polls them.
"""

import asyncio
import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.controller import pins
from poolkeeper.controller.cluster import Cluster, Data
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.jobs import files, sheet_changes
from poolkeeper.jobs.job import Job

log = logging.getLogger(__name__)

# Each ConfigMap is asked for at most once a round, however many jobs use it.
_BETWEEN_ROUNDS = 5.0
_BETWEEN_READS = 0.1
_MAX_PATHS_SHOWN = 10


class Source(NamedTuple):
    """A ConfigMap that a job's sheet or files came from, with the digest of what the job pinned."""

    # The reason that the job's SourceChanged condition gets if this source changes.
    reason: Reason
    config_map: str
    digest: str


@dataclass
class _Watched:
    job: Job
    sources: list[Source]
    # The job's generation, and whether it had finished, when `record` last saw the job.
    stage: object = None
    # When the job was last due for a check, by the steady clock.
    checked_at: float = -math.inf
    # The resource version at which each source was last compared, or None if it didn't exist.
    versions: dict[Source, int | None] = field(default_factory=dict)
    # How each source differed from the pinned copy. Empty if it didn't.
    differences: dict[Source, str] = field(default_factory=dict)


def _sources(job: Job) -> Iterator[Source]:
    spec = job.spec
    ledger = job.ledger
    if spec.items_from and ledger.sheet_digest:
        yield Source(Reason.SHEET_CHANGED, spec.items_from.config_map_key_ref.name, ledger.sheet_digest)
    if spec.files and ledger.files:
        yield Source(Reason.FILES_CHANGED, ledger.files.config_map, ledger.files.digest)


class SourceWatch:
    """Polls the ConfigMaps that jobs have pinned, and sets each job's SourceChanged condition."""

    def __init__(self) -> None:
        self._watched: dict[TrackedJob, _Watched] = {}
        self._task: asyncio.Task[None] | None = None
        # Jobs that have just been edited or have ended, when a user is likely to look.
        self._urgent: dict[TrackedJob, None] = {}
        self._has_urgent = asyncio.Event()

    def record(self, tracked: TrackedJob, job: Job) -> None:
        sources = list(_sources(job))
        watched = self._watched.get(tracked)
        if sources != (watched.sources if watched else []):
            if watched:
                tracked.set_error_condition(ConditionType.SOURCE_CHANGED, None)
            self._watched[tracked] = _Watched(job, sources, (tracked.generation, job.finished))
            if self._task is None:
                self._task = asyncio.create_task(self._run(tracked.cluster))
        elif watched and watched.stage != (tracked.generation, job.finished):
            watched.stage = (tracked.generation, job.finished)
            self._urgent[tracked] = None
            self._has_urgent.set()

    def forget(self, tracked: TrackedJob) -> None:
        self._watched.pop(tracked, None)

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    async def _run(self, cluster: Cluster) -> None:
        while self._watched:
            await self._pause(cluster, _BETWEEN_ROUNDS)
            for (namespace, name), jobs in self._by_config_map(self._due()).items():
                await self._try_check(cluster, namespace, name, jobs)
                await self._pause(cluster, _BETWEEN_READS)
        self._task = None

    def _due(self) -> list[TrackedJob]:
        """Each job is checked once after a restart, however long ago it ended."""
        due = []
        for tracked, watched in self._watched.items():
            now = tracked.clock.steady()
            if watched.sources and now - watched.checked_at >= tracked.spacing_of_checks(0):
                watched.checked_at = now
                due.append(tracked)
        return due

    async def _pause(self, cluster: Cluster, seconds: float) -> None:
        """Wait for `seconds`, and check only urgent jobs meanwhile."""
        loop = asyncio.get_running_loop()
        until = loop.time() + seconds
        while loop.time() < until:
            try:
                async with asyncio.timeout_at(until):
                    await self._has_urgent.wait()
            except TimeoutError:
                return
            self._has_urgent.clear()
            urgent = self._urgent
            self._urgent = {}
            for (namespace, name), jobs in self._by_config_map(urgent).items():
                await self._try_check(cluster, namespace, name, jobs)

    def _by_config_map(self, jobs: Iterable[TrackedJob]) -> dict[tuple[str, str], dict[TrackedJob, None]]:
        users: defaultdict[tuple[str, str], dict[TrackedJob, None]] = defaultdict(dict)
        for tracked in jobs:
            if tracked not in self._watched:
                continue
            for source in self._watched[tracked].sources:
                users[tracked.ref.namespace, source.config_map][tracked] = None
        return users

    async def _try_check(self, cluster: Cluster, namespace: str, name: str, jobs: Iterable[TrackedJob]) -> None:
        try:
            with contextlib.suppress(Problem):
                await self._check(cluster, namespace, name, jobs)
        except Exception:
            log.exception("can't compare ConfigMap %s/%s with its copies", namespace, name)

    async def _check(self, cluster: Cluster, namespace: str, name: str, jobs: Iterable[TrackedJob]) -> None:
        version = await cluster.config_map_version(namespace, name)
        due = [
            (tracked, watched, source)
            for tracked in jobs
            if (watched := self._watched.get(tracked))
            for source in watched.sources
            if source.config_map == name and watched.versions.get(source, -1) != version
        ]
        if not due:
            return
        data = await cluster.read_config_map(namespace, name)
        for tracked, watched, source in due:
            watched.differences[source] = await _difference(cluster, watched.job, source, data)
            watched.versions[source] = version
            if self._watched.get(tracked) is watched and len(watched.versions) == len(watched.sources):
                tracked.set_error_condition(ConditionType.SOURCE_CHANGED, _cause(tracked, watched))


def _cause(tracked: TrackedJob, watched: _Watched) -> Cause | None:
    changed = [source for source in watched.sources if watched.differences[source]]
    if not changed:
        return None
    what = ". ".join(f"ConfigMap {source.config_map}: {watched.differences[source]}" for source in changed)
    advice = f"The job keeps its own copy until: poolkeeper rerun {tracked.ref.name} --reload"
    return Cause(changed[0].reason, f"{what}. {advice}")


async def _difference(cluster: Cluster, job: Job, source: Source, data: Data | None) -> str:
    """Describe how the source differs from the pinned copy.

    Empty if tasks would get the same inputs from both, as from a sheet that was only saved another way.
    """
    if data is None:
        return "it was deleted"
    try:
        if source.reason is Reason.SHEET_CHANGED:
            return await _sheet_difference(cluster, job, source, data)
        return await _files_difference(cluster, job, source, data)
    except Problem as problem:
        if problem.cause.reason is Reason.KUBERNETES_UNAVAILABLE:
            raise
        return f"it has changed, and {problem.cause.message}"


async def _sheet_difference(cluster: Cluster, job: Job, source: Source, data: Data) -> str:
    assert job.spec.items_from
    key = job.spec.items_from.config_map_key_ref.key
    if key not in data.values:
        return f"key {key} was removed"
    if pins.sheet_digest(data.values[key]) == source.digest:
        return ""
    new = await pins.parse_sheet(data.values[key], job.ledger, job.spec.items_from)
    old = (await pins.pinned_sheet(cluster, job.ref.namespace, job.ledger, job.spec.items_from)).items
    changes = await pins.aside(sheet_changes.compare, old, new)
    return sheet_changes.describe(changes, old, new)


async def _files_difference(cluster: Cluster, job: Job, source: Source, data: Data) -> str:
    if files.digest_of(data.values) == source.digest or job.ledger.files is None:
        return ""
    copy = pins.files_name(job.ref.uid, job.ledger.files.rerun)
    new = await pins.aside(files.read_files, data.values)
    old = (await pins.read_files_of(cluster, job.ref.namespace, source.config_map, copy, source.digest)).by_path
    paths = sorted(path for path in old.keys() | new.keys() if old.get(path) != new.get(path))
    more = f" and {len(paths) - _MAX_PATHS_SHOWN} more" if len(paths) > _MAX_PATHS_SHOWN else ""
    return f"{', '.join(paths[:_MAX_PATHS_SHOWN])}{more} changed" if paths else ""
