"""How few values a vector can have, and what a formula's own tests prove about that."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from poolkeeper.formula.samples import expected_samples

# More samples than any history has. It keeps a huge threshold from overflowing.
_MOST_SAMPLES = 1e9
# Each source is compared with each guard at each use, which is slow for a vector joined from hundreds of sources.
_MOST_INCLUDED_SOURCES = 8


class Window(NamedTuple):
    """The samples of one metric between two times, as GetSample or GetSamplePercent reads them."""

    metric: str
    # The identities of the window's bounds.
    bounds: frozenset[int]
    # How far back the window's near and far ends are, in ticks, if both are constant.
    ages: tuple[int, int] | None

    @property
    def percent_per_sample(self) -> float | None:
        return 100 / expected_samples(*self.ages) if self.ages else None

    def contains(self, other: "Window") -> bool:
        if self.metric != other.metric or self.ages is None or other.ages is None:
            return self == other
        return self.ages[0] <= other.ages[0] and other.ages[1] <= self.ages[1]


class NewestSamples(NamedTuple):
    """The newest samples of one metric, up to a limit, as `GetSample(count)` reads them."""

    metric: str
    limit: float


# The samples that a vector was read from, or else the vector's identity.
Source: TypeAlias = Window | NewestSamples | int


class LengthGuard(NamedTuple):
    """Proof that a source has at least a certain number of values."""

    source: Source
    at_least: int


class Length(NamedTuple):
    """What is known about how many values a vector has."""

    at_least: int
    # The source that the vector is exactly as long as. None for anything but a vector.
    source: Source | None = None
    # Other sources that the vector is no shorter than.
    includes: frozenset[Source] = frozenset()

    @property
    def sources(self) -> frozenset[Source]:
        included = self.includes if len(self.includes) <= _MOST_INCLUDED_SOURCES else frozenset()
        return included if self.source is None else included | {self.source}

    def given(self, guards: Iterable[LengthGuard]) -> "Length":
        """This length, with its minimum raised to what the guards prove."""
        proved = [_proved_length(source, guard) for guard in guards for source in self.sources]
        return self._replace(at_least=max([self.at_least, *proved]))

    def matches(self, other: "Length") -> bool:
        """Whether both vectors were read in the same way. All metrics are assumed to be sampled together."""
        match self.source, other.source:
            case Window(bounds=ours), Window(bounds=theirs):
                return ours == theirs
            case NewestSamples(limit=our_limit), NewestSamples(limit=their_limit):
                return our_limit == their_limit
            case _:
                return self.source == other.source


def _proved_length(source: Source, guard: LengthGuard) -> int:
    match source, guard.source:
        case NewestSamples(metric, limit), Window() | NewestSamples() as tested if tested.metric == metric:
            return int(min(limit, guard.at_least))
        case Window() as window, Window() as tested if window.contains(tested):
            return guard.at_least
        case _:
            return guard.at_least if source == guard.source else 0


class Measure(NamedTuple):
    """How a number, such as `len(v)` or `max(0, v)`, shows that a source has values."""

    source: Source
    when_empty: float = 0.0
    # What each value adds to the number, if that is fixed.
    per_value: float | None = None

    def guards_from(self, threshold: float, *, exceeded: bool) -> frozenset[LengthGuard]:
        """What follows if the number reaches the threshold, or exceeds it."""
        if threshold < self.when_empty or (threshold == self.when_empty and not exceeded):
            return frozenset()
        count = 1
        if self.per_value:
            # Rounded, so that 70% of 10 samples is 7 and no more.
            values = round(min(threshold / self.per_value, _MOST_SAMPLES), 9)
            count = max(1, math.floor(values) + 1 if exceeded else math.ceil(values))
        # The weaker guard is what remains where two branches that proved different counts meet.
        return frozenset({LengthGuard(self.source, count), LengthGuard(self.source, 1)})

    def guards_if_changed(self) -> frozenset[LengthGuard]:
        """What follows if the number is not what it would be for an empty source."""
        return frozenset({LengthGuard(self.source, 1)})
