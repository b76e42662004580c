"""How a sheet differs from the one that a job has."""

from collections.abc import Sequence
from typing import NamedTuple

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.jobs.indexes import NO_INDEXES, format_indexes
from poolkeeper.jobs.items import Items

_MOST_NAMED = 10
_MOST_ADVISED_CHARACTERS = 200


class SheetChanges(NamedTuple):
    """Lists the tasks whose rows differ between two sheets, by index."""

    changed: BitMap
    added: BitMap
    removed: BitMap
    # The changed tasks whose item is different too.
    renamed: AbstractBitMap = NO_INDEXES


class PinnedSheet(NamedTuple):
    """Describes the copy of a sheet that a job keeps, and how it differs from the job's previous sheet."""

    total: int
    digest: str
    notices: Sequence[Cause] = ()
    # As in `SheetChanges`, compared with the sheet that this one replaces.
    changed: AbstractBitMap = NO_INDEXES
    renamed: AbstractBitMap = NO_INDEXES

    def with_changes(self, changes: SheetChanges) -> "PinnedSheet":
        return self._replace(changed=changes.changed, renamed=changes.renamed)


def compare(old: Items, new: Items) -> SheetChanges:
    before = len(old.items)
    after = len(new.items)
    changed = BitMap(index for index in range(min(before, after)) if old.variables(index) != new.variables(index))
    renamed = BitMap(index for index in changed if old.items[index] != new.items[index])
    return SheetChanges(changed, BitMap(range(before, after)), BitMap(range(after, before)), renamed)


def describe(changes: SheetChanges, old: Items, new: Items) -> str:
    """Describes the changes for the user. Empty if every task would get what it got."""
    parts = {
        "changed": _rows(new, changes.changed),
        "added": _rows(new, changes.added),
        "removed": _rows(old, changes.removed),
    }
    return "; ".join(f"{rows} {verb}" for verb, rows in parts.items() if rows)


def require_successes_kept(changes: SheetChanges, old: Items, new: Items, succeeded: AbstractBitMap) -> None:
    """Raises `Problem` if a row that succeeded is changed or removed, since its results would no longer match."""
    spoiled = SheetChanges(changes.changed & succeeded, BitMap(), changes.removed & succeeded)
    faults = describe(spoiled, old, new)
    if not faults:
        return
    redo = "redo every task with --all"
    if not spoiled.removed:
        indexes = format_indexes(changes.changed | changes.added, _MOST_ADVISED_CHARACTERS)
        if not indexes.endswith("..."):
            redo = f"redo those tasks with --indexes {indexes}, or all with --all"
    advice = f"put them back and add new rows at the end, or {redo}"
    raise Problem(Reason.SUCCEEDED_ROW_CHANGED, f"rows that succeeded differ: {faults}. To go on, {advice}")


def _rows(items: Items, indexes: AbstractBitMap) -> str:
    named = [f"row {items.row_number(index)} (task {index})" for index in indexes[:_MOST_NAMED]]
    more = f" and {len(indexes) - len(named)} more" if len(indexes) > len(named) else ""
    return ", ".join(named) + more
