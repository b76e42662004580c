"""Sets of task indexes. A million tasks are a few ranges, never an object each."""

import base64
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator
from pyroaring import AbstractBitMap, BitMap, FrozenBitMap

_SHOWN_CHARACTERS = 80


def _pack(indexes: BitMap) -> str:
    indexes.run_optimize()
    return base64.b64encode(indexes.serialize()).decode()


Indexes = Annotated[
    BitMap, PlainValidator(lambda text: BitMap.deserialize(base64.b64decode(text))), PlainSerializer(_pack)
]


NO_INDEXES = FrozenBitMap()


def frozen(indexes: AbstractBitMap) -> FrozenBitMap:
    return FrozenBitMap(indexes, optimize=False) if indexes else NO_INDEXES


def united(indexes: AbstractBitMap | None, more: AbstractBitMap) -> BitMap | None:
    """The union of two sets, or None if it is empty. The ledger stores an empty set as None."""
    return BitMap().union(indexes or NO_INDEXES, more) or None


def including(indexes: BitMap | None, index: int) -> BitMap:
    """Adds an index to a set that may be None. It changes the set in place, since it runs for each task."""
    indexes = indexes or BitMap()
    indexes.add(index)
    return indexes


def within(indexes: AbstractBitMap | None, among: AbstractBitMap) -> BitMap | None:
    """The intersection of two sets, or None if it is empty."""
    return (BitMap(indexes or NO_INDEXES) & among) or None


def first(indexes: AbstractBitMap, count: int) -> BitMap:
    if count >= len(indexes):
        return BitMap(indexes)
    return BitMap(range(indexes[count])) & indexes


def runs(indexes: AbstractBitMap) -> Iterator[tuple[int, int]]:
    """The first and last index of each unbroken run."""
    yield from zip(indexes - indexes.shift(1), indexes - indexes.shift(-1), strict=True)


def format_indexes(indexes: AbstractBitMap, limit: int) -> str:
    """Writes indexes as in `0-77,79`. The text ends in `...` if it would pass `limit` characters."""
    parts: list[str] = []
    length = 0
    for start, end in runs(indexes):
        part = str(start) if start == end else f"{start}-{end}"
        length += len(part) + 1
        if length > limit:
            return ",".join([*parts, "..."])
        parts.append(part)
    return ",".join(parts)


def name_tasks(indexes: AbstractBitMap) -> str:
    """Names tasks in a message, as in `tasks 0-77,79`."""
    noun = "tasks" if len(indexes) > 1 else "task"
    return f"{noun} {format_indexes(indexes, _SHOWN_CHARACTERS)}"


def parse_indexes(text: str) -> BitMap:
    """Reads what `format_indexes` writes. A range may be written either way round."""
    indexes = BitMap()
    for part in text.split(","):
        if part not in ("", "..."):
            ends = list(map(int, part.split("-")))
            indexes.add_range(min(ends), max(ends) + 1)
    return indexes


@dataclass(slots=True)
class Counts:
    """Holds a small count for each task, such as its failures, as one set of indexes for each count."""

    by_count: Mapping[int, AbstractBitMap]

    def get(self, index: int) -> int:
        # This method is called ten times for each try, and most jobs have no counts.
        if not self.by_count:
            return 0
        for count, indexes in self.by_count.items():
            if index in indexes:
                return count
        return 0

    def having(self, count: int, among: AbstractBitMap) -> BitMap:
        if count:
            return BitMap(among) & self.by_count.get(count, NO_INDEXES)
        return BitMap(among) - BitMap().union(*self.by_count.values())

    @property
    def total(self) -> int:
        return sum(count * len(indexes) for count, indexes in self.by_count.items())


NO_COUNTS = Counts({})


@dataclass(slots=True)
class Tally(Counts):
    """Holds counts by task that can be changed, and stored in the ledger."""

    by_count: dict[int, Indexes] = field(default_factory=dict)

    def add(self, index: int, amount: int = 1) -> int:
        count = self.pop(index) + amount
        if count:
            self.by_count.setdefault(count, BitMap()).add(index)
        return count

    def pop(self, index: int) -> int:
        count = self.get(index)
        if count:
            self.by_count[count].remove(index)
            if not self.by_count[count]:
                del self.by_count[count]
        return count

    def discard(self, indexes: AbstractBitMap) -> None:
        self.by_count = {count: left for count, some in self.by_count.items() if (left := some - indexes)}

    def frozen(self) -> Counts:
        if not self.by_count:
            return NO_COUNTS
        return Counts({count: frozen(indexes) for count, indexes in self.by_count.items()})
