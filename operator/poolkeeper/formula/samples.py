"""The methods of sampled variables. Each method reads only the samples asked for, however long the history is."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from poolkeeper.formula.errors import INSUFFICIENT_SAMPLES, Fault, did_you_mean
from poolkeeper.formula.functions import wrong_arguments
from poolkeeper.formula.state import PoolState
from poolkeeper.formula.values import TICKS_PER_SECOND, Interval, Timestamp, Value, Vector

SAMPLE_PERIOD_SECONDS = 30
DEFAULT_REQUIRED_PERCENT = 70.0
# A sample can take this long to become readable.
SAMPLE_LAG = Interval(60 * TICKS_PER_SECOND)

_PERIOD = Interval(SAMPLE_PERIOD_SECONDS * TICKS_PER_SECOND)
_BOUNDS: list[tuple[type, ...]] = [(Interval,), (Timestamp,)]
_WINDOWS = [*_BOUNDS, *(start + end for start in _BOUNDS for end in _BOUNDS)]
_WINDOW_TEXT = "one or two timestamps or timeintervals"

# For each method: its result type, its signatures, and the signatures in words.
_METHODS: dict[str, tuple[type, list[tuple[type, ...]], str]] = {
    "GetSample": (
        tuple,
        [(float,), *_WINDOWS, *((*window, float) for window in _WINDOWS)],
        f"a count, or {_WINDOW_TEXT} and an optional percentage",
    ),
    "GetSamplePercent": (float, _WINDOWS, _WINDOW_TEXT),
    "GetSamplePeriod": (Interval, [()], "no arguments"),
    "Count": (float, [()], "no arguments"),
    "HistoryBeginTime": (Timestamp, [()], "no arguments"),
}


def method_result_type(method: str, arguments: tuple[type, ...]) -> type:
    if method not in _METHODS:
        raise Fault(f"Unknown method: {method}{did_you_mean(method, _METHODS)}")
    result, signatures, wanted = _METHODS[method]
    if arguments not in signatures:
        raise wrong_arguments(method, wanted, arguments)
    return result


def require_sensible_argument(value: Value, index: int) -> None:
    """Refuse a count, percentage or look-back that no pool could satisfy."""
    if isinstance(value, Interval) and value.ticks < 0:
        raise Fault("A look-back interval can't be negative")
    if isinstance(value, float):
        if index == 0 and value < 0:
            raise Fault(f"A sample count can't be negative, but is {value:g}")
        if index > 0 and not 0 <= value <= 100:
            raise Fault(f"The required percentage must be from 0 to 100, not {value:g}")


def expected_samples(near: int, far: int) -> int:
    """How many samples are 100% of the window between two ages, in ticks."""
    return max(1, (far - near) // _PERIOD.ticks)


def _time_of(sample: tuple[float, float]) -> float:
    taken, _ = sample
    return taken


class History:
    """The samples of one metric, with the methods that a formula can call on them."""

    def __init__(self, metric: str, state: PoolState) -> None:
        self._metric = metric
        self._now = state.now
        self._samples = state.samples.get(metric.removeprefix("$"), ())

    def call(self, method: str, arguments: Sequence[Any]) -> Value:
        method_result_type(method, tuple(map(type, arguments)))
        for index, argument in enumerate(arguments):
            require_sensible_argument(argument, index)
        match method, arguments:
            case "GetSample", [float(count)]:
                return self.newest(int(count))
            case "GetSample", [*bounds, float(percent)]:
                return self._window(bounds, percent)
            case "GetSample", _:
                return self._window(arguments, DEFAULT_REQUIRED_PERCENT)
            case "GetSamplePercent", _:
                _, percent = self._locate(arguments)
                return percent
            case "GetSamplePeriod", _:
                return _PERIOD
            case "Count", _:
                return float(len(self._samples))
            case _:
                return Timestamp.from_epoch(_time_of(self._samples[0]) if self._samples else self._now)

    def newest(self, count: int) -> Vector:
        return self._values(range(max(0, len(self._samples) - count), len(self._samples)))

    def _window(self, bounds: Sequence[Interval | Timestamp], required: float) -> Vector:
        indexes, percent = self._locate(bounds)
        if percent < required:
            shortfall = f"{self._metric} wanted {required:g}%, received {int(percent)}%"
            raise Fault(f"Insufficient data from data set: {shortfall}", INSUFFICIENT_SAMPLES)
        return self._values(indexes)

    def _locate(self, bounds: Sequence[Interval | Timestamp]) -> tuple[range, float]:
        """The indexes of the samples after the far bound and up to the near one, and their percentage of those
        expected."""
        ages = [self._age_in_ticks(bound) for bound in bounds]
        near, far = sorted(ages if len(ages) == 2 else [0, *ages])
        first, end = (
            bisect_right(self._samples, self._now - age / TICKS_PER_SECOND, key=_time_of) for age in (far, near)
        )
        return range(first, end), min(100.0, 100 * (end - first) / expected_samples(near, far))

    def _age_in_ticks(self, bound: Interval | Timestamp) -> int:
        return bound.ticks if isinstance(bound, Interval) else Timestamp.from_epoch(self._now).ticks - bound.ticks

    def _values(self, indexes: range) -> Vector:
        # Samples are read by index, because a deque is a Sequence but can't be sliced.
        values = tuple([float(value) for _, value in map(self._samples.__getitem__, indexes)])
        if not all(map(math.isfinite, values)):
            raise Fault(f"{self._metric} has a sample that is not a finite number")
        return values
