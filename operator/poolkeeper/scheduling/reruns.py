"""What a rerun with options may do, and how a sheet differs from the one that a job has."""

from collections.abc import Sequence
from typing import NamedTuple

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.api.job import ItemsFrom
from poolkeeper.scheduling.indexes import Tally, parse_indexes
from poolkeeper.scheduling.items import Items
from poolkeeper.scheduling.ledger import Ledger, PinnedFiles

_MOST_NAMED = 10


class PinnedSheet(NamedTuple):
    total: int
    digest: str
    notices: Sequence[Cause] = ()


class RerunPlan(NamedTuple):
    # None for all that have not succeeded.
    chosen: AbstractBitMap | None = None
    # What was read anew.
    sheet: PinnedSheet | None = None
    files: PinnedFiles | None = None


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


def reopen(ledger: Ledger, rerun: int, plan: RerunPlan, now: float) -> None:
    """Begins a new run, in which retries count afresh."""
    ledger.renumbered_run = max(rerun, ledger.run + 1, ledger.highest_run + 1)
    ledger.run_began = max(round(now * 1000), ledger.run_began + 1)
    ledger.rerun, ledger.refused_rerun, ledger.files = rerun, None, plan.files or ledger.files
    if plan.sheet:
        ledger.sheet_rerun = rerun
    if plan.chosen is None:
        ledger.failed, ledger.left_out, ledger.recent_failures = BitMap(), None, []
    else:
        ledger.succeeded -= plan.chosen
        ledger.left_out = BitMap(range(ledger.total)).difference(ledger.succeeded, plan.chosen)
        ledger.failed &= ledger.left_out
        ledger.recent_failures = [each for each in ledger.recent_failures if each.index in ledger.failed]
    ledger.failures, ledger.interruptions = Tally(), Tally()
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
        advice = "put them back, add new rows at the end, or name changed tasks in --indexes to redo them"
        raise Problem(Reason.SUCCEEDED_ROW_CHANGED, f"rows that succeeded differ: {faults}. To go on, {advice}")


def _rows(items: Items, indexes: Sequence[int] | AbstractBitMap) -> str:
    named = [f"row {items.row_number(index)} (task {index})" for index in indexes[:_MOST_NAMED]]
    more = f" and {len(indexes) - len(named)} more" if len(indexes) > len(named) else ""
    return ", ".join(named) + more
