"""Whether two jobs that go task by task have their items in the same order."""

from collections.abc import Callable, Hashable, Sequence

from poolkeeper.jobs.items import Items

_SHOWN_CHARACTERS = 80


def why_out_of_order(own: Items, upstream: Items, upstream_name: str) -> str:
    """Empty if each index means the same in both, or if the two have different things for items."""
    count = min(len(own.items), len(upstream.items))
    index = _first_misplaced(count, own.items.__getitem__, upstream.items.__getitem__)
    if index is not None:
        return _describe(index, own.items[index], upstream.items[index], upstream_name)
    if not (own.columns and upstream.columns):
        return ""
    # A sample can have several rows, as for its lanes.
    index = _first_misplaced(count, own.cells, upstream.cells)
    return "" if index is None else _describe(index, _row(own.cells(index)), _row(upstream.cells(index)), upstream_name)


def _first_misplaced(count: int, own: Callable[[int], Hashable], upstream: Callable[[int], Hashable]) -> int | None:
    """The first index that differs, if at any such index each job has something that the other has elsewhere."""
    differing = [index for index in range(count) if own(index) != upstream(index)]
    ours, theirs = {hash(own(index)) for index in differing}, {hash(upstream(index)) for index in differing}
    is_shuffled = any(hash(own(index)) in theirs and hash(upstream(index)) in ours for index in differing)
    return differing[0] if is_shuffled else None


def _row(cells: Sequence[str]) -> str:
    return ",".join(cells)


def _describe(index: int, own: str, upstream: str, upstream_name: str) -> str:
    own, upstream = own[:_SHOWN_CHARACTERS], upstream[:_SHOWN_CHARACTERS]
    pair = f"index {index} is {own!r} here, but {upstream!r} in job {upstream_name}"
    return f"{pair}. EachTask pairs tasks by index, so give both jobs their items in the same order"
