"""Which of a job's tasks are released, held back or skipped because of the jobs in its `after`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.job import Dependency
from poolkeeper.api.matrix import MAX_TASKS
from poolkeeper.jobs.indexes import NO_INDEXES, name_tasks
from poolkeeper.jobs.ledger import Gate, Redo, RowVersions

_EVERY_TASK = BitMap(range(MAX_TASKS))
# In seconds. A task's start time comes from a cloud's clock, and a job's creation time from the API server's.
_MAX_CLOCK_SKEW = 60


class Upstream(NamedTuple):
    """The present state of a job that another job waits for."""

    # 0 until the job's sheet has been read.
    total: int
    succeeded: AbstractBitMap
    # The tasks that failed for good, or were skipped.
    lost: AbstractBitMap
    has_ended: bool
    has_succeeded: bool
    # Tells the job from another of its name. Empty if its spec can't be read.
    identity: str = ""
    created: float = 0.0
    redos: tuple[Redo, ...] = ()
    # The job's half of `RowVersions`. Empty if it has no items, or none yet.
    rows: str = ""
    is_stale: bool = False
    # The job has ended, and files that it failed to redo are still among its results.
    keeps_old_results: bool = False
    storage: dict[str, tuple[str, ...]] | None = None
    outputs: str | None = None


class Downstream(NamedTuple):
    """What a gate needs to know of the job that waits behind it."""

    total: int
    rows: str
    started_at: float | None


class GateUpdate(NamedTuple):
    """A gate's new state, and what that means for the tasks of the waiting job."""

    gate: Gate
    # Tasks whose inputs have changed: those that are to be redone, and those that are to be left stale.
    to_redo: AbstractBitMap = NO_INDEXES
    to_leave: AbstractBitMap = NO_INDEXES


def advance(gate: Gate, dependency: Dependency, upstream: Upstream | None, job: Downstream) -> GateUpdate:
    """Released tasks stay released until redone. If the upstream job is deleted, skipped tasks stay skipped."""
    is_each = dependency.when == "EachTask"
    step = GateUpdate(gate)
    if upstream and upstream.identity:
        step = _close_for_changed_inputs(gate, upstream, job, is_each)
    if is_each:
        return step._replace(gate=_release_each_task(step.gate, upstream, job))
    if upstream is None or step.gate.is_open:
        return step
    is_open = upstream.has_succeeded or (upstream.has_ended and dependency.when == "Ended")
    failed = _EVERY_TASK if upstream.has_ended and not is_open else None
    return step._replace(gate=replace(step.gate, is_open=is_open, failed=failed))


def _close_for_changed_inputs(gate: Gate, upstream: Upstream, job: Downstream, is_each: bool) -> GateUpdate:
    """Closes the gate to the tasks whose inputs have changed since it was last looked at."""
    redos = upstream.redos
    if not is_each:
        redos = tuple(replace(redo, tasks=_EVERY_TASK) for redo in redos[-1:])
    if _is_namesake(gate, upstream, job):
        anew = Gate(identity=upstream.identity, redos=redos, stale=gate.stale, was_replaced=True)
        return GateUpdate(anew, to_leave=_EVERY_TASK)
    seen = gate.redos
    is_stale = upstream.is_stale or (upstream.keeps_old_results and not is_each)
    gate = replace(gate, identity=upstream.identity, redos=redos, upstream_is_stale=is_stale, storage=upstream.storage)
    gate = replace(gate, outputs_read=gate.outputs_read or upstream.outputs, outputs=upstream.outputs)
    if gate.was_replaced and not gate.stale:
        gate = replace(gate, was_replaced=False)
    if redos == seen:
        return GateUpdate(gate)
    to_redo, to_leave = _changed_tasks(seen, redos)
    passed = gate.passed
    if passed:
        passed = passed - to_redo - to_leave
    return GateUpdate(replace(gate, is_open=False, passed=passed), to_redo, to_leave)


def _is_namesake(gate: Gate, upstream: Upstream, job: Downstream) -> bool:
    if gate.identity:
        return gate.identity != upstream.identity
    # An earlier release stored no identity. A job can't have waited for one that was created after it started.
    has_released = gate.is_open or bool(gate.passed)
    return has_released and job.started_at is not None and upstream.created > job.started_at + _MAX_CLOCK_SKEW


def _changed_tasks(seen: Sequence[Redo], present: Sequence[Redo]) -> tuple[BitMap, BitMap]:
    """Returns the tasks to redo, and those to leave stale. A redo can also vanish, if the upstream job is restored."""
    seen_tasks = {redo.at: redo.tasks for redo in seen}
    still_redone = BitMap().union(*(redo.tasks for redo in present))
    changes = [(redo, redo.tasks - seen_tasks.get(redo.at, NO_INDEXES)) for redo in present]
    changes += [(redo, redo.tasks - still_redone) for redo in seen]
    to_redo = BitMap().union(*(tasks for redo, tasks in changes if redo.redoes_downstream))
    to_leave = BitMap().union(*(tasks for redo, tasks in changes if not redo.redoes_downstream))
    return to_redo, to_leave


def _release_each_task(gate: Gate, upstream: Upstream | None, job: Downstream) -> Gate:
    if upstream and not upstream.total:
        # The upstream job has no tasks until it has read its sheet, and may fail before that.
        if upstream.has_ended:
            return replace(gate, failed=_EVERY_TASK - (gate.passed or NO_INDEXES))
        return replace(gate, failed=None)
    if upstream:
        passed = (gate.passed or BitMap()) | upstream.succeeded
        failed = BitMap(range(upstream.total) if upstream.has_ended else upstream.lost) - passed
        rows = RowVersions(job.rows, upstream.rows) if job.rows and upstream.rows else None
        gate = replace(gate, passed=passed, failed=failed or None, total=upstream.total, rows=rows)
    if gate.total == job.total > 0:
        return replace(gate, has_matched=True)
    return gate


def disorder(gate: Gate) -> str:
    """The message that says how the two jobs' items are out of order. Empty if they are not known to be."""
    pairing = gate.present_pairing
    return pairing.disorder if pairing else ""


def _indexes_match(gate: Gate) -> bool:
    """Until both jobs have had the same number of tasks, an index may not mean the same in both."""
    return gate.has_matched or not gate.total


def _released_tasks(gate: Gate) -> AbstractBitMap:
    is_paired = _indexes_match(gate) and not gate.awaits_pairing and not disorder(gate)
    return gate.passed if gate.passed and is_paired else NO_INDEXES


def held_back(gates: Sequence[Gate], among: AbstractBitMap) -> BitMap:
    return BitMap().union(*(among - _released_tasks(gate) for gate in gates if not gate.is_open))


def failed_upstream(gates: Sequence[Gate], among: AbstractBitMap) -> BitMap:
    return BitMap().union(*(among & gate.failed for gate in gates if gate.failed and _indexes_match(gate)))


def why_waiting(gate: Gate, dependency: Dependency, total: int, waiting: AbstractBitMap) -> Cause:
    """Says why this gate holds back the tasks in `waiting`."""
    name = dependency.job
    if dependency.when != "EachTask":
        verb = "end" if dependency.when == "Ended" else "succeed"
        return Cause(Reason.WAITING_FOR_UPSTREAM, f"waits for job {name} to {verb}; see poolkeeper status {name}")
    if disorder(gate):
        return Cause(Reason.ITEMS_OUT_OF_ORDER, disorder(gate))
    if gate.total and not gate.awaits_pairing and (not gate.has_matched or waiting.max() >= gate.total):
        advice = (
            "EachTask needs as many in both; run poolkeeper rerun --reload on the other job, "
            "or cancel this one and then reload it or create it again"
        )
        return Cause(Reason.UNEQUAL_COUNTS, f"this job has {total} tasks, but job {name} has {gate.total}. {advice}")
    return Cause(Reason.WAITING_FOR_UPSTREAM, f"waits for {name_tasks(waiting)} of job {name}")


def why_skipped(gates: Sequence[Gate], after: Sequence[Dependency], skipped: AbstractBitMap) -> str:
    pairs = zip(gates, after, strict=True)
    names = dict.fromkeys(dependency.job for gate, dependency in pairs if gate.failed and gate.failed & skipped)
    return f"{len(skipped)} skipped for a failure in job {' and '.join(names)}, whose rerun lets them go on"
