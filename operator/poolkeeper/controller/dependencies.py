"""Which jobs wait for which, by name, and carries each one's progress to those that wait for it."""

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

# Looking for near names takes a while among more jobs than this.
_MOST_COMPARED = 500
# A rerun is shown as begun after so many seconds, even if the jobs after it can't be saved.
_DOWNSTREAM_PATIENCE = 10.0
_LOOK_AGAIN_AFTER = 0.05
_FAILED_AT_ONCE = Upstream(0, NO_INDEXES, NO_INDEXES, has_ended=True, has_succeeded=False)


class JobName(NamedTuple):
    namespace: str
    name: str


def _name_of(tracked: TrackedJob) -> JobName:
    return JobName(tracked.ref.namespace, tracked.ref.name)


def _awaited_by(tracked: TrackedJob) -> list[JobName]:
    return [JobName(tracked.ref.namespace, each.job) for each in tracked.spec.after] if tracked.spec else []


class Dependencies:
    def __init__(self, touch: Callable[[TrackedJob], None]) -> None:
        self._touch = touch
        self._jobs: dict[JobName, TrackedJob] = {}
        # In the order that they came. The values mean nothing.
        self._dependents: defaultdict[JobName, dict[TrackedJob, None]] = defaultdict(dict)
        # For each job that waits for itself, the names on the way round.
        self._cycles: dict[TrackedJob, Sequence[str]] = {}
        # The revision of each awaited job's ledger that its dependents have been told.
        self._told: dict[TrackedJob, int] = {}

    def add(self, tracked: TrackedJob) -> None:
        """Before the job's ledger is read, so that a job which it waits for doesn't go unnoticed meanwhile."""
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
        self._told.pop(tracked, None)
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
        members = [start] if start in came_from else []
        while members and came_from[members[0]] is not start:
            members.insert(0, came_from[members[0]])
        for member in members:
            self._cycles[member] = [each.ref.name for each in (start, *members)]
            self._touch(member)

    def _upstream(self, name: JobName) -> Upstream | None:
        tracked = self._jobs.get(name)
        if tracked is None:
            return None
        if tracked.job:
            # Its rerun may yet be refused, or may have begun just before a restart.
            return None if tracked.job.wants_rerun else tracked.job.as_upstream()
        return _FAILED_AT_ONCE if tracked.holds(ConditionType.FAILED) else None

    def follow(self, tracked: TrackedJob, job: Job) -> bool:
        """Bring the job up to date with those that it waits for. True if that changes it."""
        if not job.spec.after or tracked.leaving:
            return False
        reason = tracked.upstream_wait
        # The jobs of a cycle would redo each other for ever.
        upstreams = [None if tracked in self._cycles else self._upstream(name) for name in _awaited_by(tracked)]
        changed = job.follow(upstreams, tracked.may_have_run, tracked.clock.now())
        tracked.record_run(job)
        tracked.upstream_wait = min(self._waits(tracked, job), key=_is_ordinary, default=None)
        return changed or tracked.upstream_wait != reason

    def upstream_jobs(self, tracked: TrackedJob) -> list[Job | None]:
        """For each entry of `after`. None if that job doesn't exist, or its ledger has not been read."""
        return [upstream.job if upstream else None for upstream in self.upstreams(tracked)]

    def upstreams(self, tracked: TrackedJob) -> list[TrackedJob | None]:
        return [self._jobs.get(name) for name in _awaited_by(tracked)]

    def next_to_pair(self, tracked: TrackedJob, job: Job) -> int | None:
        """The position in `after` of a job whose items must be compared with this one's, and can be now."""
        for position, (gate, name) in enumerate(zip(job.gates, _awaited_by(tracked), strict=False)):
            upstream = self._jobs.get(name)
            if gate.awaits_pairing and (upstream is None or upstream.job):
                return position
        return None

    def has_dependents(self, tracked: TrackedJob) -> bool:
        return _name_of(tracked) in self._dependents

    def _downstream(self, tracked: TrackedJob) -> list[TrackedJob]:
        """Down the whole chain."""
        found = [tracked]
        for each in found:
            found += [later for later in self._dependents.get(_name_of(each), ()) if later not in found]
        return found[1:]

    async def save_downstream(self, tracked: TrackedJob) -> None:
        """So that whoever sees that a rerun has begun finds no later job green with the results that it replaces."""
        with contextlib.suppress(Problem, TimeoutError):
            async with asyncio.timeout(_DOWNSTREAM_PATIENCE):
                later = [each for each in self._downstream(tracked) if not each.leaving]
                while self._are_catching_up(later):
                    await asyncio.sleep(_LOOK_AGAIN_AFTER)
            for each in later:
                each.report()
                await each.save()
        tracked.downstream_lags = False

    def _are_catching_up(self, jobs: Sequence[TrackedJob]) -> bool:
        changed = [each for each in jobs if each.job and self.follow(each, each.job)]
        for each in changed:
            self._touch(each)
        return bool(changed) or any(map(_is_being_paired, jobs))

    def _waits(self, tracked: TrackedJob, job: Job) -> Iterator[Cause]:
        for gate, dependency, name in zip(job.gates, job.spec.after, _awaited_by(tracked), strict=True):
            if not (waiting := gates.held_back([gate], job.waiting)):
                continue
            if cycle := self._cycles.get(tracked):
                advice = "delete one of them, and create it without that entry of after"
                yield Cause(Reason.DEPENDENCY_CYCLE, f"these jobs wait for each other: {' -> '.join(cycle)}; {advice}")
            elif name not in self._jobs:
                others = self._jobs if len(self._jobs) <= _MOST_COMPARED else ()
                near = [each.name for each in others if each.namespace == name.namespace and each != _name_of(tracked)]
                yield Cause(Reason.UPSTREAM_NOT_FOUND, not_found(names.JOB_KIND, name.name, near))
            else:
                yield gates.why_waiting(gate, dependency, job.ledger.total, waiting)

    def tell_dependents(self, tracked: TrackedJob) -> None:
        dependents = self._dependents.get(_name_of(tracked)) if self._dependents else None
        revision = tracked.job.ledger.revision if tracked.job else -1
        if dependents and (revision < 0 or self._told.get(tracked) != revision):
            self._told[tracked] = revision
            for dependent in dependents:
                if dependent.job and self.follow(dependent, dependent.job):
                    self._touch(dependent)

    async def hand_on(self, tracked: TrackedJob) -> None:
        """Returns once every job that waits for this one has saved what it reached. Raises `Problem` otherwise."""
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
    """One that has a problem may never get that far."""
    is_stuck = tracked.problem is not None or tracked.leaving
    return tracked.job is not None and not is_stuck and any(gate.awaits_pairing for gate in tracked.job.gates)


def _is_ordinary(cause: Cause) -> bool:
    return cause.reason is Reason.WAITING_FOR_UPSTREAM
