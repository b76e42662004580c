"""Tracks which jobs wait for which (`spec.after`), and passes each job's progress on to its dependents."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.controller.not_found import not_found
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.jobs import gates
from poolkeeper.jobs.gates import Upstream
from poolkeeper.jobs.indexes import NO_INDEXES
from poolkeeper.jobs.job import Job

# Among more jobs than this, it takes too long to suggest similar names.
_MAX_JOBS_FOR_SUGGESTIONS = 500
# A rerun is shown as begun after this many seconds, even if the downstream jobs can't be saved.
_DOWNSTREAM_TIMEOUT = 10.0
_POLL_INTERVAL = 0.05
_FAILED_WITHOUT_LEDGER = Upstream(0, NO_INDEXES, NO_INDEXES, has_ended=True, has_succeeded=False)


class JobName(NamedTuple):
    """Identifies a job as `spec.after` does: by name, whichever object has that name just now."""

    namespace: str
    name: str


def _name_of(tracked: TrackedJob) -> JobName:
    return JobName(tracked.ref.namespace, tracked.ref.name)


def _awaited_by(tracked: TrackedJob) -> list[JobName]:
    if not tracked.spec:
        return []
    return [JobName(tracked.ref.namespace, dependency.job) for dependency in tracked.spec.after]


class Dependencies:
    """The graph of which jobs wait for which. It calls `touch` for each job that a change affects."""

    def __init__(self, touch: Callable[[TrackedJob], None]) -> None:
        self._touch = touch
        self._jobs: dict[JobName, TrackedJob] = {}
        # The jobs that wait for each name, as an ordered set.
        self._dependents: defaultdict[JobName, dict[TrackedJob, None]] = defaultdict(dict)
        # For each job in a dependency cycle, the names along the cycle.
        self._cycles: dict[TrackedJob, Sequence[str]] = {}
        # The revision of each awaited job's ledger that its dependents have been told.
        self._sent_revisions: dict[TrackedJob, int] = {}

    def add(self, tracked: TrackedJob) -> None:
        """Call this before the job's ledger is read, so that what the job waits for is known meanwhile."""
        name = _name_of(tracked)
        is_new = not tracked.gone and self._jobs.get(name) is not tracked
        if is_new:
            self._jobs[name] = tracked
        for awaited in _awaited_by(tracked):
            self._dependents[awaited][tracked] = None
        if is_new and name in self._dependents:
            self._record_cycle(tracked)
            self._touch_dependents(name)

    def remove(self, tracked: TrackedJob) -> None:
        name = _name_of(tracked)
        self._sent_revisions.pop(tracked, None)
        for awaited in _awaited_by(tracked):
            self._dependents[awaited].pop(tracked, None)
            if not self._dependents[awaited]:
                del self._dependents[awaited]
        if self._jobs.get(name) is tracked:
            del self._jobs[name]
            self._touch_dependents(name)
        if self._cycles.pop(tracked, None):
            for other in list(self._cycles):
                del self._cycles[other]
                self._record_cycle(other)
                self._touch(other)

    def _touch_dependents(self, name: JobName) -> None:
        for dependent in list(self._dependents.get(name, ())):
            self._touch(dependent)

    def _record_cycle(self, start: TrackedJob) -> None:
        came_from: dict[TrackedJob, TrackedJob] = {}
        waiting = [start]
        while waiting and start not in came_from:
            current = waiting.pop()
            for upstream in filter(None, map(self._jobs.get, _awaited_by(current))):
                if upstream not in came_from:
                    came_from[upstream] = current
                    waiting.append(upstream)
        if start not in came_from:
            return
        members = [start]
        while came_from[members[0]] is not start:
            members.insert(0, came_from[members[0]])
        for member in members:
            self._cycles[member] = [tracked.ref.name for tracked in (start, *members)]
            self._touch(member)

    def _upstream(self, name: JobName) -> Upstream | None:
        tracked = self._jobs.get(name)
        if tracked is None:
            return None
        if tracked.job:
            if tracked.job.wants_rerun:
                # The rerun may yet be refused, or may have begun just before a restart.
                return None
            return tracked.job.as_upstream()
        return _FAILED_WITHOUT_LEDGER if tracked.holds(ConditionType.FAILED) else None

    def follow(self, tracked: TrackedJob, job: Job) -> bool:
        """Bring the job up to date with its upstream jobs. Returns True if that changes the job or why it waits."""
        if not job.spec.after or tracked.leaving:
            return False
        earlier_wait = tracked.upstream_wait
        # The jobs of a cycle would redo each other for ever.
        upstreams = [None if tracked in self._cycles else self._upstream(name) for name in _awaited_by(tracked)]
        changed = job.follow(upstreams, tracked.may_have_run, tracked.clock.now())
        tracked.record_run(job)
        tracked.upstream_wait = min(self._waits(tracked, job), key=_is_ordinary, default=None)
        return changed or tracked.upstream_wait != earlier_wait

    def upstream_jobs(self, tracked: TrackedJob) -> list[Job | None]:
        """The job for each entry of `after`, or None if it doesn't exist or its ledger has not been read."""
        return [upstream.job if upstream else None for upstream in self.upstreams(tracked)]

    def upstreams(self, tracked: TrackedJob) -> list[TrackedJob | None]:
        return [self._jobs.get(name) for name in _awaited_by(tracked)]

    def next_to_pair(self, tracked: TrackedJob, job: Job) -> int | None:
        """The position in `after` of an upstream job whose items are due and ready to be compared with this job's."""
        for position, (gate, upstream) in enumerate(zip(job.gates, self.upstreams(tracked), strict=False)):
            if gate.awaits_pairing and (upstream is None or upstream.job):
                return position
        return None

    def has_dependents(self, tracked: TrackedJob) -> bool:
        return _name_of(tracked) in self._dependents

    def _downstream(self, tracked: TrackedJob) -> list[TrackedJob]:
        """The jobs that wait for this job, directly or through others."""
        found = [tracked]
        for upstream in found:
            found += [dependent for dependent in self._dependents.get(_name_of(upstream), ()) if dependent not in found]
        return found[1:]

    async def save_downstream(self, tracked: TrackedJob) -> None:
        """Save the downstream jobs' statuses before this job's status shows its rerun.

        Whoever sees that the rerun has begun then finds no downstream job that is Complete on the replaced results.
        """
        with contextlib.suppress(Problem, TimeoutError):
            async with asyncio.timeout(_DOWNSTREAM_TIMEOUT):
                downstream = [dependent for dependent in self._downstream(tracked) if not dependent.leaving]
                while self._are_catching_up(downstream):
                    await asyncio.sleep(_POLL_INTERVAL)
            for dependent in downstream:
                dependent.report()
                await dependent.save()
        tracked.downstream_lags = False

    def _are_catching_up(self, jobs: Sequence[TrackedJob]) -> bool:
        changed = [tracked for tracked in jobs if tracked.job and self.follow(tracked, tracked.job)]
        for tracked in changed:
            self._touch(tracked)
        return bool(changed) or any(map(_is_being_paired, jobs))

    def _waits(self, tracked: TrackedJob, job: Job) -> Iterator[Cause]:
        for gate, dependency, name in zip(job.gates, job.spec.after, _awaited_by(tracked), strict=True):
            if not (waiting := gates.held_back([gate], job.waiting)):
                continue
            if cycle := self._cycles.get(tracked):
                advice = "delete one of them, and create it without that entry of after"
                yield Cause(Reason.DEPENDENCY_CYCLE, f"these jobs wait for each other: {' -> '.join(cycle)}; {advice}")
            elif name not in self._jobs:
                candidates = self._names_to_suggest(tracked)
                yield Cause(Reason.UPSTREAM_NOT_FOUND, not_found(names.JOB_KIND, name.name, candidates))
            else:
                yield gates.why_waiting(gate, dependency, job.ledger.total, waiting)

    def _names_to_suggest(self, tracked: TrackedJob) -> list[str]:
        if len(self._jobs) > _MAX_JOBS_FOR_SUGGESTIONS:
            return []
        own = _name_of(tracked)
        return [other.name for other in self._jobs if other.namespace == own.namespace and other != own]

    def update_dependents(self, tracked: TrackedJob) -> None:
        if not self._dependents:
            return
        dependents = self._dependents.get(_name_of(tracked))
        revision = tracked.job.ledger.revision if tracked.job else -1
        if dependents and (revision < 0 or self._sent_revisions.get(tracked) != revision):
            self._sent_revisions[tracked] = revision
            for dependent in dependents:
                if dependent.job and self.follow(dependent, dependent.job):
                    self._touch(dependent)

    async def save_dependents(self, tracked: TrackedJob) -> None:
        """Returns once every dependent has saved how far this job got. Raises `Problem` if one can't yet."""
        for dependent in list(self._dependents.get(_name_of(tracked), ())):
            if dependent.leaving or (dependent.problem and not dependent.job):
                continue
            if dependent.job is None:
                raise Problem(
                    Reason.WAITING_FOR_JOBS, f"job {dependent.ref.name} waits for it, and is still being read"
                )
            if self.follow(dependent, dependent.job):
                self._touch(dependent)
            if _is_being_paired(dependent):
                raise Problem(Reason.WAITING_FOR_JOBS, f"job {dependent.ref.name} is still reading its rows")
            await dependent.save()


def _is_being_paired(tracked: TrackedJob) -> bool:
    """False for a job that has a problem or is being deleted, since its rows may never be compared."""
    is_stuck = tracked.problem is not None or tracked.leaving
    return tracked.job is not None and not is_stuck and any(gate.awaits_pairing for gate in tracked.job.gates)


def _is_ordinary(cause: Cause) -> bool:
    return cause.reason is Reason.WAITING_FOR_UPSTREAM
