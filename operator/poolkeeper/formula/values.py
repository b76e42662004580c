"""The language's types. Every value is valid by construction: doubles are finite and times are in range."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TypeAlias

from poolkeeper.formula.errors import Fault

# Times count whole ticks of 100 ns, the smallest interval that the language can name.
TICKS_PER_MICROSECOND = 10
TICKS_PER_SECOND = 10_000_000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def _ticks_since_epoch(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1) * TICKS_PER_MICROSECOND


_TIMESTAMP_TICKS = range(
    _ticks_since_epoch(datetime.min.replace(tzinfo=UTC)), _ticks_since_epoch(datetime.max.replace(tzinfo=UTC))
)


@dataclass(frozen=True, order=True, slots=True)
class Interval:
    """A length of time in ticks, which the language calls a timeinterval."""

    ticks: int

    def __post_init__(self) -> None:
        if abs(self.ticks) >= 2**63:
            raise Fault("Overflow: the time interval is too long")

    @property
    def seconds(self) -> float:
        return self.ticks / TICKS_PER_SECOND


@dataclass(frozen=True, order=True, slots=True)
class Timestamp:
    """A moment, in ticks since 1970."""

    ticks: int

    def __post_init__(self) -> None:
        if self.ticks not in _TIMESTAMP_TICKS:
            raise Fault("Overflow: the timestamp is outside the years 1 to 9999")

    @classmethod
    def from_epoch(cls, seconds: float) -> "Timestamp":
        # A float holds today's epoch to about a microsecond; finer digits are noise.
        return cls(round(finite(seconds * 1e6)) * TICKS_PER_MICROSECOND)

    @classmethod
    def from_datetime(cls, moment: datetime) -> "Timestamp":
        return cls(_ticks_since_epoch(moment))

    @property
    def utc(self) -> datetime:
        return _EPOCH + timedelta(microseconds=self.ticks // TICKS_PER_MICROSECOND)


Vector: TypeAlias = tuple[float, ...]
Value: TypeAlias = float | Vector | str | Timestamp | Interval

TYPE_NAMES: dict[type, str] = {
    float: "double",
    tuple: "doubleVec",
    str: "string",
    Timestamp: "timestamp",
    Interval: "timeinterval",
}


def finite(number: float) -> float:
    if not math.isfinite(number):
        raise Fault("Overflow: the result is not a finite number")
    return number


def wrong_type(what: str, wanted: type, found: type) -> Fault:
    hint = "; reduce it with max(0, ...) or the like" if (wanted, found) == (float, tuple) else ""
    return Fault(f"{what} must be a {TYPE_NAMES[wanted]}, not a {TYPE_NAMES[found]}{hint}")
