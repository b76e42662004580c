"""What a rerun does to a ledger, and how a sheet differs from the one that a job has."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.api.job import ItemsFrom, JobSpec
from poolkeeper.api.matrix import MAX_TASKS
from poolkeeper.scheduling.indexes import NO_INDEXES, Tally, format_indexes, parse_indexes, united, within
from poolkeeper.scheduling.items import Items
from poolkeeper.scheduling.ledger import Ledger, PinnedFiles, Recipe, Redo
from poolkeeper.scheduling.task import RunTerms

_MOST_NAMED = 10
# Of a set of indexes in one of the launcher's variables.
_MOST_CHARACTERS = 8000


class PinnedSheet(NamedTuple):
    total: int
    digest: str
    notices: Sequence[Cause] = ()
    # The tasks whose rows differ from those of the sheet that it replaces, and those of them that have another item.
    changed: AbstractBitMap = NO_INDEXES
    renamed: AbstractBitMap = NO_INDEXES

    def replacing(self, old: Items, new: Items) -> "PinnedSheet":
        changed = compare(old, new).changed
        return self._replace(changed=changed, renamed=BitMap(i for i in changed if old.items[i] != new.items[i]))


class RerunPlan(NamedTuple):
    # None for all that have not succeeded.
    chosen: AbstractBitMap | None = None
    # What was read anew.
    sheet: PinnedSheet | None = None
    files: PinnedFiles | None = None
    drops_checkpoints: bool = False
    redoes_downstream: bool = True


class SheetChanges(NamedTuple):
    """By index."""

    changed: BitMap
    added: range
    removed: range


def skips_rows(ledger: Ledger, source: ItemsFrom | None) -> bool:
    """A job reads its sheet one way for good, or a restart or a reload could give an index another row."""
    return ledger.sheet_skips_rows if ledger.sheet_digest else not (source and source.keep_all_rows)


def choose(indexes: str | None, total: int) -> BitMap | None:
    chosen = None if indexes is None else parse_indexes(indexes)
    if chosen and chosen.max() >= total:
        raise Problem(Reason.NO_SUCH_TASK, f"there is no task {chosen.max()}; the job has {total}, numbered from 0")
    return chosen


def recipe_of(spec: JobSpec) -> Recipe:
    fields = spec.model_dump(mode="json", include={"image", "command", "env", "volumes"}, exclude_defaults=True)
    return Recipe(hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16], spec.outputs)


def has_no_results(ledger: Ledger, spec: JobSpec) -> bool:
    """Whether its next run must redo every task, since none has a file where `outputs` says."""
    has_moved = spec.outputs is not None and ledger.recipe is not None and ledger.recipe.outputs != spec.outputs
    return has_moved or (ledger.verdict is not None and ledger.verdict.reason == Reason.NO_RESULTS)


def _next_moment(ledger: Ledger, now: float) -> int:
    """In milliseconds, and later than any that the ledger has, whatever the clock says."""
    earlier = (ledger.run_began, *(redo.at for redo in ledger.redos), *(ledger.fresh_checkpoints or ()))
    return max(round(now * 1000), max(earlier) + 1)


def note_redo(ledger: Ledger, tasks: AbstractBitMap, now: float, redoes_downstream: bool = True) -> None:
    """Tells later jobs that the job's results change, and that those of `tasks` no longer hold."""
    if ledger.intermixed and ledger.intermixed.intersect(tasks):
        tasks = ledger.intermixed | tasks
    earlier = (replace(redo, tasks=redo.tasks - tasks) for redo in ledger.redos)
    latest = Redo(_next_moment(ledger, now), BitMap(tasks), redoes_downstream)
    ledger.redos = (*(redo for redo in earlier if redo.tasks), latest)


def drop_checkpoints(ledger: Ledger, tasks: AbstractBitMap, now: float) -> None:
    if not tasks:
        return
    moment = _next_moment(ledger, now)
    earlier = {at: left for at, some in (ledger.fresh_checkpoints or {}).items() if (left := some - tasks)}
    ledger.fresh_checkpoints = earlier | {moment: BitMap(tasks)}
    if len(_fresh_checkpoints(ledger)) > _MOST_CHARACTERS - 100:
        # To drop too many only costs time.
        ledger.fresh_checkpoints = {moment: BitMap(range(MAX_TASKS))}
    if ledger.usage:
        ledger.usage.earlier = {index: held for index, held in ledger.usage.earlier.items() if index not in tasks}


def _fresh_checkpoints(ledger: Ledger) -> str:
    by_moment = (ledger.fresh_checkpoints or {}).items()
    return " ".join(f"{at}:{format_indexes(tasks, _MOST_CHARACTERS)}" for at, tasks in by_moment)


def run_terms(ledger: Ledger, job_name: str) -> RunTerms:
    # A task that is cut from this list can only be taken for one in conflict, which loses no result.
    tasks = format_indexes(BitMap(range(ledger.total)) - (ledger.kept or NO_INDEXES), _MOST_CHARACTERS)
    return RunTerms(
        job_name, ledger.run_began, tasks.removesuffix(",..."), _fresh_checkpoints(ledger), ledger.clears_up_to
    )


def forget_results(ledger: Ledger, tasks: AbstractBitMap) -> None:
    """Whether they succeeded or failed, the tasks are as if they had never run."""
    ledger.may_have_results = united(ledger.may_have_results, ledger.succeeded & tasks)
    ledger.succeeded, ledger.failed = ledger.succeeded - tasks, ledger.failed - tasks
    ledger.left_out = ledger.left_out and ledger.left_out - tasks
    ledger.failures.discard(tasks)
    ledger.interruptions.discard(tasks)
    ledger.recent_failures = [failure for failure in ledger.recent_failures if failure.index not in tasks]
    ledger.gates = tuple(replace(gate, stale=gate.stale and gate.stale - tasks) for gate in ledger.gates)
    ledger.overwritten = within(ledger.overwritten, ledger.succeeded)
    ledger.of_earlier_recipe = within(ledger.of_earlier_recipe, ledger.succeeded)
    ledger.published_nothing = within(ledger.published_nothing, ledger.succeeded)
    ledger.conflicts = within(ledger.conflicts, ledger.failed)
    if not ledger.conflicts:
        ledger.first_conflict = ""
    for part in ledger.usage.parts.values() if ledger.usage else ():
        part.failed_tasks = within(part.failed_tasks, ledger.failed)
        part.failed = len(part.failed_tasks or ())


def leave_old_rows(ledger: Ledger, spec: JobSpec, sheet: PinnedSheet, now: float) -> None:
    """Before `sheet` replaces the job's: notes which files on the storage will no longer be where their rows are."""
    _remove_rows(ledger, spec, BitMap(range(sheet.total, ledger.total)), now)
    with_files = ledger.succeeded | (ledger.may_have_results or NO_INDEXES)
    if spec.outputs is not None and (ledger.intermixed or ledger.last_removed or with_files.intersect(sheet.renamed)):
        added = BitMap(range(ledger.total, sheet.total))
        _intermix(ledger, added.union(sheet.renamed, ledger.conflicts or NO_INDEXES), sheet.total)


def _intermix(ledger: Ledger, tasks: AbstractBitMap, total: int) -> None:
    clears_up = BitMap([0] if ledger.last_removed else [])
    ledger.intermixed = within(united(ledger.intermixed, tasks | clears_up), BitMap(range(total)))


def ready_for_downstream(ledger: Ledger) -> AbstractBitMap:
    """The tasks whose results a later job may read."""
    mixed = ledger.intermixed
    return ledger.succeeded if not mixed or mixed <= ledger.succeeded else ledger.succeeded - mixed


def note_success(ledger: Ledger, index: int, published_nothing: bool) -> None:
    ledger.succeeded.add(index)
    ledger.failures.pop(index)
    if published_nothing:
        ledger.published_nothing = ledger.published_nothing or BitMap()
        ledger.published_nothing.add(index)
    if index == 0 and ledger.last_removed == ledger.clears_up_to:
        ledger.last_removed = 0
    if ledger.intermixed and ledger.intermixed <= ledger.succeeded and not (ledger.overwritten or ledger.last_removed):
        ledger.intermixed = None


def _ask_to_clear_up(ledger: Ledger, last_index: int) -> None:
    ledger.last_removed = max(ledger.last_removed, last_index)
    # A try of the present run may have come too early.
    ledger.clears_up_to = 0


def _remove_rows(ledger: Ledger, spec: JobSpec, removed: AbstractBitMap, now: float) -> None:
    forget_results(ledger, removed)
    # Other rows may get their indexes.
    drop_checkpoints(ledger, removed, now)
    with_files = within(ledger.may_have_results, removed)
    if with_files and spec.outputs is not None:
        _ask_to_clear_up(ledger, with_files.max())
    ledger.may_have_results = ledger.may_have_results and ledger.may_have_results - removed
    ledger.outdated = ledger.outdated and ledger.outdated - removed


def note_lost_results(ledger: Ledger, spec: JobSpec, tasks: AbstractBitMap) -> None:
    """These tasks ran after the backup that the ledger comes from. They may have published, and been built on."""
    known = BitMap(range(ledger.total))
    if unfinished := (known & tasks) - ledger.succeeded:
        note_redo(ledger, unfinished, now=0)
    appended = tasks - known if known else NO_INDEXES
    drop_checkpoints(ledger, appended, now=0)
    if appended and spec.outputs is not None:
        _ask_to_clear_up(ledger, appended.max())
    if spec.outputs is not None and spec.items_from:
        _intermix(ledger, tasks, ledger.total)


def reopen(ledger: Ledger, spec: JobSpec, plan: RerunPlan, now: float) -> None:
    """Decides what a rerun runs. Retries count afresh."""
    everything = BitMap(range(ledger.total))
    chosen = everything if has_no_results(ledger, spec) else plan.chosen
    to_run = everything - ledger.succeeded if chosen is None else chosen
    if ledger.last_removed:
        to_run = to_run | BitMap([0])
    redone = ledger.succeeded & to_run
    forget_results(ledger, to_run)
    ledger.left_out = everything.difference(ledger.succeeded, to_run) or None
    ledger.recent_failures = [each for each in ledger.recent_failures if each.index in ledger.failed]
    ledger.failures, ledger.interruptions = Tally(), Tally()
    if to_run or not ledger.total:
        note_redo(ledger, redone, now, plan.redoes_downstream)
    changed_rows = plan.sheet.changed if plan.sheet else NO_INDEXES
    drop_checkpoints(ledger, (to_run if plan.drops_checkpoints else redone) | changed_rows, now)
    if plan.files:
        pin_files(ledger, plan.files)
    ledger.rerun, ledger.refused_rerun = spec.rerun, None


def pin_files(ledger: Ledger, files: PinnedFiles) -> None:
    if ledger.files and ledger.files.digest != files.digest:
        ledger.of_earlier_recipe = united(ledger.of_earlier_recipe, ledger.succeeded)
    ledger.files = files


def begin_run(ledger: Ledger, spec: JobSpec, least_number: int, now: float) -> None:
    """Each run has cloud objects of its own, so nothing of an earlier one can be taken for its results."""
    ledger.renumbered_run = max(least_number, ledger.highest_run + 1)
    ledger.run_began = _next_moment(ledger, now)
    ledger.clears_up_to = ledger.last_removed
    ledger.kept = BitMap(ledger.succeeded) or None
    recipe = recipe_of(spec)
    if ledger.recipe and ledger.recipe.digest != recipe.digest:
        ledger.of_earlier_recipe = united(ledger.of_earlier_recipe, ledger.succeeded)
    ledger.recipe = recipe
    ledger.verdict = ledger.finished_at = ledger.started_at = None
    if ledger.usage:
        ledger.usage.killed_with, ledger.usage.earlier = None, {}
    for share in ledger.shares.values():
        share.note = {}


def compare(old: Items, new: Items) -> SheetChanges:
    before, after = len(old.items), len(new.items)
    changed = BitMap(index for index in range(min(before, after)) if old.variables(index) != new.variables(index))
    return SheetChanges(changed, range(before, after), range(after, before))


def describe(changes: SheetChanges, old: Items, new: Items) -> str:
    """Empty if every task would get what it got."""
    parts = {
        "changed": _rows(new, changes.changed),
        "added": _rows(new, changes.added),
        "removed": _rows(old, changes.removed),
    }
    return "; ".join(f"{rows} {verb}" for verb, rows in parts.items() if rows)


def require_successes_kept(changes: SheetChanges, old: Items, new: Items, succeeded: AbstractBitMap) -> None:
    """Their results would no longer be those of their rows."""
    spoiled = SheetChanges(changes.changed & succeeded, range(0), range(0))
    removed = _rows(old, BitMap(changes.removed) & succeeded)
    if faults := "; ".join(filter(None, [describe(spoiled, old, new), removed and f"{removed} removed"])):
        redo = "redo every task with --all"
        if not removed:
            redo = f"redo those tasks with --indexes {format_indexes(spoiled.changed, 200)}, or all with --all"
        advice = f"put them back and add new rows at the end, or {redo}"
        raise Problem(Reason.SUCCEEDED_ROW_CHANGED, f"rows that succeeded differ: {faults}. To go on, {advice}")


def _rows(items: Items, indexes: Sequence[int] | AbstractBitMap) -> str:
    named = [f"row {items.row_number(index)} (task {index})" for index in indexes[:_MOST_NAMED]]
    more = f" and {len(indexes) - len(named)} more" if len(indexes) > len(named) else ""
    return ", ".join(named) + more
