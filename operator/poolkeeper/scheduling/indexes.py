"""Sets of task indexes. A million tasks are a few ranges, never an object each."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator
from pyroaring import BitMap


def _pack(indexes: BitMap) -> str:
    indexes.run_optimize()
    return base64.b64encode(indexes.serialize()).decode()


Indexes = Annotated[
    BitMap, PlainValidator(lambda text: BitMap.deserialize(base64.b64decode(text))), PlainSerializer(_pack)
]


def first(indexes: BitMap, count: int) -> BitMap:
    if count >= len(indexes):
        return indexes.copy()
    return indexes & BitMap(range(indexes[count]))


def runs(indexes: BitMap) -> Iterator[tuple[int, int]]:
    """The first and last index of each unbroken run."""
    yield from zip(indexes - indexes.shift(1), indexes - indexes.shift(-1), strict=True)


def format_indexes(indexes: BitMap, limit: int) -> str:
    """Such as `0-77,79`, ending in `...` if it would pass `limit` characters."""
    parts: list[str] = []
    length = 0
    for start, end in runs(indexes):
        part = str(start) if start == end else f"{start}-{end}"
        length += len(part) + 1
        if length > limit:
            return ",".join([*parts, "..."])
        parts.append(part)
    return ",".join(parts)


@dataclass(slots=True)
class Tally:
    """A small count for each index, kept as one set for each count."""

    by_count: dict[int, Indexes] = field(default_factory=dict)

    def get(self, index: int) -> int:
        for count, indexes in self.by_count.items():
            if index in indexes:
                return count
        return 0

    def add(self, index: int, amount: int = 1) -> int:
        count = self.pop(index) + amount
        self.by_count.setdefault(count, BitMap()).add(index)
        return count

    def pop(self, index: int) -> int:
        count = self.get(index)
        if count:
            self.by_count[count].remove(index)
            if not self.by_count[count]:
                del self.by_count[count]
        return count

    def having(self, count: int, among: BitMap) -> BitMap:
        if count:
            return among & self.by_count.get(count, BitMap())
        return among.difference(*self.by_count.values()) if self.by_count else among.copy()
