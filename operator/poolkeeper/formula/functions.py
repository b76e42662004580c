"""The built-in functions: their signatures, and the values of those that need nothing but arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from poolkeeper.formula.errors import Fault, did_you_mean
from poolkeeper.formula.times import parse_time
from poolkeeper.formula.values import TYPE_NAMES, Timestamp, Value, Vector, finite


class EmptyVector(Fault):
    """A function has no values to work on. Azure doesn't document what it does then."""

    def __init__(self, function: str) -> None:
        super().__init__(f"{function}() of an empty vector; test len() in a ?: first")


def _mean(numbers: Sequence[float]) -> float:
    return math.fsum(numbers) / len(numbers)


def _sample_deviation(numbers: Sequence[float]) -> float:
    if len(numbers) < 2:
        raise Fault("std() needs at least two values")
    return math.dist(numbers, [_mean(numbers)] * len(numbers)) / math.sqrt(len(numbers) - 1)


def _round_half_away(number: float) -> float:
    fraction, whole = math.modf(number)
    return whole + math.copysign(1, number) if abs(fraction) >= 0.5 else whole


def _percentile(vector: Vector, percent: float) -> float:
    if not 0 <= percent <= 100:
        raise Fault(f"percentile() needs a percentage from 0 to 100, not {percent:g}")
    if not vector:
        raise EmptyVector("percentile")
    return sorted(vector)[max(0, math.ceil(percent * len(vector) / 100) - 1)]


def _element(vector: Vector, index: float) -> float:
    # The service is known to get past val(GetSample(1), 0) on a pool that has no samples yet.
    if not vector and index == 0:
        return 0.0
    if not 0 <= index < len(vector):
        raise Fault(f"val() has no index {index:g} in a vector of length {len(vector)}")
    return vector[int(index)]


_REDUCTIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "avg": _mean,
    "len": len,
    "max": max,
    "min": min,
    "norm": lambda numbers: math.hypot(*numbers),
    "range": lambda numbers: max(numbers) - min(numbers),
    "std": _sample_deviation,
    "sum": math.fsum,
}
_DEFINED_WHEN_EMPTY = {"len", "norm", "sum"}
_LOGARITHMS: dict[str, Callable[[float], float]] = {"lg": math.log2, "ln": math.log, "log": math.log10}
_SCALARS: dict[str, Callable[..., float]] = {
    "ceil": math.ceil,
    "floor": math.floor,
    "round": _round_half_away,
    "percentile": _percentile,
    "val": _element,
}
_SIGNATURES: dict[str, list[tuple[type, ...]]] = {
    "ceil": [(float,)],
    "floor": [(float,)],
    "round": [(float,)],
    "percentile": [(tuple, float)],
    "val": [(tuple, float)],
    "rand": [()],
    "stop": [()],
    "time": [(), (str,)],
}

FUNCTIONS = frozenset({*_REDUCTIONS, *_LOGARITHMS, *_SIGNATURES})


def require_function(name: str) -> None:
    if name not in FUNCTIONS:
        raise Fault(f"Unknown function: {name}{did_you_mean(name, FUNCTIONS)}")


def values_needed(name: str) -> int:
    """The fewest values that a function has a result for. For `val` that depends on the index instead."""
    if name == "std":
        return 2
    if name == "percentile" or (name in _REDUCTIONS and name not in _DEFINED_WHEN_EMPTY):
        return 1
    return 0


def wrong_arguments(name: str, wanted: str, found: Sequence[type]) -> Fault:
    return Fault(f"{name}() takes {wanted}, not {_listed(found)}")


def _listed(types: Sequence[type]) -> str:
    return f"({', '.join(TYPE_NAMES[kind] for kind in types)})"


def result_type(name: str, arguments: tuple[type, ...]) -> type:
    """The type that a known function returns. Raises Fault if the arguments don't fit the function."""
    if name in _SIGNATURES:
        if arguments not in _SIGNATURES[name]:
            raise wrong_arguments(name, " or ".join(map(_listed, _SIGNATURES[name])), arguments)
        return Timestamp if name == "time" else float
    if not arguments or not {float, tuple}.issuperset(arguments):
        raise wrong_arguments(name, "one or more doubles or vectors", arguments)
    return tuple if name in _LOGARITHMS and arguments != (float,) else float


def apply_function(name: str, arguments: Sequence[Any]) -> Value:
    """Calls a function whose arguments passed `result_type`. The evaluator handles `rand()`, `stop()` and `time()`."""
    if name in _REDUCTIONS:
        return _reduce(name, _flatten(arguments))
    if name in _LOGARITHMS:
        numbers = _flatten(arguments)
        if numbers and min(numbers) <= 0:
            raise Fault(f"{name}() needs positive values, not {min(numbers):g}")
        logarithms = tuple(map(_LOGARITHMS[name], numbers))
        return logarithms[0] if len(arguments) == 1 and isinstance(arguments[0], float) else logarithms
    if name == "time":
        return parse_time(arguments[0])
    return float(_SCALARS[name](*arguments))


def _reduce(name: str, numbers: Sequence[float]) -> float:
    if not numbers and name not in _DEFINED_WHEN_EMPTY:
        raise EmptyVector(name)
    try:
        return finite(float(_REDUCTIONS[name](numbers)))
    except OverflowError:
        raise Fault(f"Overflow in {name}()") from None


def _flatten(arguments: Sequence[float | Vector]) -> list[float]:
    numbers: list[float] = []
    for argument in arguments:
        if isinstance(argument, tuple):
            numbers.extend(argument)
        else:
            numbers.append(argument)
    return numbers
