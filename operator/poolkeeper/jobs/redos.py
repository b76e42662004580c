"""Which results and checkpoints a job gives up when its inputs change, and how downstream jobs learn of that."""

from dataclasses import replace

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.job import JobSpec
from poolkeeper.api.matrix import MAX_TASKS
from poolkeeper.jobs import abandoned
from poolkeeper.jobs.indexes import NO_INDEXES, format_indexes, including, united, within
from poolkeeper.jobs.ledger import Ledger, Redo
from poolkeeper.jobs.sheet_changes import PinnedSheet

# The longest that a set of indexes may be in one of the launcher's variables.
MOST_CHARACTERS = 8000


def next_moment(ledger: Ledger, now: float) -> int:
    """A timestamp in milliseconds that is later than any in the ledger, whatever the clock says."""
    earlier = (ledger.run_began, *(redo.at for redo in ledger.redos), *(ledger.fresh_checkpoints or ()))
    return max(round(now * 1000), max(earlier) + 1)


def record_redo(ledger: Ledger, tasks: AbstractBitMap, now: float, redoes_downstream: bool = True) -> None:
    """Tells downstream jobs that this job's results change, and that the results of `tasks` no longer hold."""
    if ledger.intermixed and ledger.intermixed.intersect(tasks):
        tasks = ledger.intermixed | tasks
    earlier = (replace(redo, tasks=redo.tasks - tasks) for redo in ledger.redos)
    latest = Redo(next_moment(ledger, now), BitMap(tasks), redoes_downstream)
    ledger.redos = (*(redo for redo in earlier if redo.tasks), latest)


def drop_checkpoints(ledger: Ledger, tasks: AbstractBitMap, now: float) -> None:
    if not tasks:
        return
    moment = next_moment(ledger, now)
    earlier = {at: left for at, some in (ledger.fresh_checkpoints or {}).items() if (left := some - tasks)}
    ledger.fresh_checkpoints = earlier | {moment: BitMap(tasks)}
    if len(fresh_checkpoints(ledger)) > MOST_CHARACTERS - 100:
        # The list would not fit in a variable. To drop every task's checkpoint only costs time.
        ledger.fresh_checkpoints = {moment: BitMap(range(MAX_TASKS))}
    if ledger.usage:
        ledger.usage.earlier = {index: held for index, held in ledger.usage.earlier.items() if index not in tasks}


def fresh_checkpoints(ledger: Ledger) -> str:
    """The value of `RunInfo.fresh_checkpoints`."""
    by_moment = (ledger.fresh_checkpoints or {}).items()
    return " ".join(f"{at}:{format_indexes(tasks, MOST_CHARACTERS)}" for at, tasks in by_moment)


def forget_results(ledger: Ledger, tasks: AbstractBitMap) -> None:
    """Makes the tasks as if they had never run, whether they succeeded or failed."""
    ledger.may_have_results = united(ledger.may_have_results, ledger.succeeded & tasks)
    ledger.succeeded = ledger.succeeded - tasks
    ledger.failed = ledger.failed - tasks
    if ledger.left_out:
        ledger.left_out = ledger.left_out - tasks
    ledger.forget_failures(tasks)
    ledger.interruptions.discard(tasks)
    ledger.recent_failures = [failure for failure in ledger.recent_failures if failure.index not in tasks]
    ledger.gates = tuple(replace(gate, stale=gate.stale - tasks) if gate.stale else gate for gate in ledger.gates)
    ledger.overwritten = within(ledger.overwritten, ledger.succeeded)
    ledger.redone_beside_abandoned = within(ledger.redone_beside_abandoned, ledger.succeeded)
    ledger.of_earlier_recipe = within(ledger.of_earlier_recipe, ledger.succeeded)
    ledger.published_nothing = within(ledger.published_nothing, ledger.succeeded)
    ledger.cancelled = within(ledger.cancelled, ledger.failed)
    ledger.conflicts = within(ledger.conflicts, ledger.failed)
    if not ledger.conflicts:
        ledger.first_conflict = ""
    if ledger.usage:
        for pool_usage in ledger.usage.parts.values():
            pool_usage.failed_tasks = within(pool_usage.failed_tasks, ledger.failed)
            pool_usage.failed = len(pool_usage.failed_tasks or ())


def outdate(ledger: Ledger, changed: AbstractBitMap, now: float) -> None:
    """The inputs of these tasks have changed, so they must run again, from the start and in a new run."""
    if not changed or not (tasks := BitMap(range(ledger.total)) & changed):
        return
    # A try that is under way keeps its number, by which its backend knows it.
    forget_results(ledger, tasks - ledger.held)
    drop_checkpoints(ledger, tasks, now)
    record_redo(ledger, tasks, now)
    if ledger.finished_at is None:
        ledger.outdated = united(ledger.outdated, tasks)


def leave_stale(ledger: Ledger, position: int, changed: AbstractBitMap, now: float) -> None:
    """Marks tasks as stale, in place of redoing them, after the job at `position` in `after` changed their inputs.

    The results that they have made, or are making, stay.
    """
    if not changed:
        return
    begun = ledger.succeeded | ledger.held
    gate = ledger.gates[position]
    ledger.set_gate(position, replace(gate, stale=united(gate.stale, begun & changed)))
    others = (BitMap(range(ledger.total)) & changed) - begun
    drop_checkpoints(ledger, others, now)
    if ledger.finished_at is None:
        outdate(ledger, others.difference(ledger.failed, ledger.left_out or NO_INDEXES), now)


def leave_old_rows(ledger: Ledger, spec: JobSpec, sheet: PinnedSheet, now: float) -> None:
    """Records which files on the storage will no longer match their rows. Call it before `sheet` is pinned."""
    _remove_rows(ledger, spec, BitMap(range(sheet.total, ledger.total)), now)
    with_files = ledger.succeeded | (ledger.may_have_results or NO_INDEXES)
    if spec.outputs is not None and (ledger.intermixed or ledger.last_removed or with_files.intersect(sheet.renamed)):
        added = BitMap(range(ledger.total, sheet.total))
        _intermix(ledger, added.union(sheet.renamed, ledger.conflicts or NO_INDEXES), sheet.total)


def _remove_rows(ledger: Ledger, spec: JobSpec, removed: AbstractBitMap, now: float) -> None:
    forget_results(ledger, removed)
    # Other rows may later get the removed rows' indexes.
    drop_checkpoints(ledger, removed, now)
    with_files = within(ledger.may_have_results, removed)
    if with_files and spec.outputs is not None:
        _request_cleanup(ledger, with_files.max())
    if ledger.may_have_results:
        ledger.may_have_results = ledger.may_have_results - removed
    if ledger.outdated:
        ledger.outdated = ledger.outdated - removed


def _request_cleanup(ledger: Ledger, last_index: int) -> None:
    """Has task 0 delete the files of removed rows, up to `last_index`."""
    ledger.last_removed = max(ledger.last_removed, last_index)
    ledger.highest_removed = max(ledger.highest_removed, last_index)
    # A try of task 0 in the present run may have started before these rows were removed, so it doesn't count.
    ledger.clears_up_to = 0


def _intermix(ledger: Ledger, tasks: AbstractBitMap, total: int) -> None:
    """Adds tasks to `Ledger.intermixed`, along with task 0 if it has files to delete."""
    clears_up = BitMap([0] if ledger.last_removed else [])
    ledger.intermixed = within(united(ledger.intermixed, tasks | clears_up), BitMap(range(total)))


def record_lost_results(ledger: Ledger, spec: JobSpec, tasks: AbstractBitMap) -> None:
    """Records tasks that ran after the ledger's backup was made. Downstream jobs may have used their results."""
    known = BitMap(range(ledger.total))
    if unfinished := (known & tasks) - ledger.succeeded:
        record_redo(ledger, unfinished, now=0)
    appended = tasks - known if known else NO_INDEXES
    drop_checkpoints(ledger, appended, now=0)
    if appended and spec.outputs is not None:
        _request_cleanup(ledger, appended.max())
    if spec.outputs is not None and spec.items_from:
        _intermix(ledger, tasks, ledger.total)


def record_success(ledger: Ledger, index: int, published_nothing: bool) -> None:
    ledger.succeeded.add(index)
    if ledger.failures.get(index):
        ledger.forget_failures(BitMap([index]))
    if ledger.abandoned:
        abandoned.record_success(ledger, index)
    if published_nothing:
        ledger.published_nothing = including(ledger.published_nothing, index)
    if index == 0 and ledger.last_removed == ledger.clears_up_to:
        ledger.last_removed = 0
    if ledger.intermixed and ledger.intermixed <= ledger.succeeded and not (ledger.overwritten or ledger.last_removed):
        ledger.intermixed = None


def ready_for_downstream(ledger: Ledger) -> AbstractBitMap:
    """The tasks whose results a downstream job may read."""
    mixed = ledger.intermixed
    if not mixed or mixed <= ledger.succeeded:
        return ledger.succeeded
    return ledger.succeeded - mixed


def keeps_old_results(ledger: Ledger, spec: JobSpec) -> bool:
    """Whether the job has ended with files on the storage that a task was to replace, and didn't."""
    if spec.outputs is None or ledger.finished_at is None or not ledger.may_have_results:
        return False
    not_redone = ledger.may_have_results - ledger.succeeded
    return any(not_redone.intersect(redo.tasks) for redo in ledger.redos)
