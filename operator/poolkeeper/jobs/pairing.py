"""Checks that two jobs which are paired by EachTask have their items in the same order."""

from collections.abc import Callable, Hashable, Sequence

from poolkeeper.jobs.items import Items

_SHOWN_CHARACTERS = 80


def why_items_misaligned(own: Items, upstream: Items, upstream_name: str) -> str:
    """Returns a message for the user. Empty if each index means the same in both jobs, or their items are unrelated."""
    count = min(len(own.items), len(upstream.items))
    index = _first_misplaced(count, own.items.__getitem__, upstream.items.__getitem__)
    if index is not None:
        return _describe(index, own.items[index], upstream.items[index], upstream_name)
    if not (own.columns and upstream.columns):
        return ""
    # A sample can have several rows, as for its sequencing lanes, so whole rows are compared too.
    index = _first_misplaced(count, own.cells, upstream.cells)
    if index is None:
        return ""
    return _describe(index, _row(own.cells(index)), _row(upstream.cells(index)), upstream_name)


def _first_misplaced(count: int, own: Callable[[int], Hashable], upstream: Callable[[int], Hashable]) -> int | None:
    """The first index whose items differ, if at some such index each job has what the other has elsewhere."""
    differing = [index for index in range(count) if own(index) != upstream(index)]
    ours = {hash(own(index)) for index in differing}
    theirs = {hash(upstream(index)) for index in differing}
    is_shuffled = any(hash(own(index)) in theirs and hash(upstream(index)) in ours for index in differing)
    return differing[0] if is_shuffled else None


def _row(cells: Sequence[str]) -> str:
    return ",".join(cells)


def _describe(index: int, own: str, upstream: str, upstream_name: str) -> str:
    own = own[:_SHOWN_CHARACTERS]
    upstream = upstream[:_SHOWN_CHARACTERS]
    pair = f"index {index} is {own!r} here, but {upstream!r} in job {upstream_name}"
    return f"{pair}. EachTask pairs tasks by index, so give both jobs their items in the same order"
