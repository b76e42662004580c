"""Which operators apply to which types. The evaluator and the checker read the same table."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from poolkeeper.formula.errors import Fault
from poolkeeper.formula.values import TYPE_NAMES, Interval, Timestamp, Value, Vector, finite


class Operation(NamedTuple):
    """What an operator does to operands of certain types, and the type of its result."""

    result: type
    apply: Callable[..., Value]


def _divide(dividend: float, divisor: float) -> float:
    if divisor == 0:
        raise Fault("Division by zero")
    return dividend / divisor


def _scaled(ticks: float) -> Interval:
    return Interval(round(finite(ticks)))


def _arithmetic(sign: str, compute: Callable[[float, float], float]) -> dict[tuple[Any, ...], Operation]:
    def pairwise(left: Vector, right: Vector) -> Vector:
        if len(left) != len(right):
            raise Fault(f"Operator {sign} needs vectors of one length, not {len(left)} and {len(right)}")
        return tuple(map(finite, map(compute, left, right)))

    return {
        (sign, float, float): Operation(float, lambda left, right: finite(compute(left, right))),
        (sign, tuple, float): Operation(tuple, lambda left, right: pairwise(left, (right,) * len(left))),
        (sign, tuple, tuple): Operation(tuple, pairwise),
    }


def _comparison(holds: Callable[[Any, Any], bool]) -> Operation:
    return Operation(float, lambda left, right: float(holds(left, right)))


COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    ">=": operator.ge,
    ">": operator.gt,
    "!=": operator.ne,
}

_OPERATIONS: dict[tuple[Any, ...], Operation] = {
    **_arithmetic("+", operator.add),
    **_arithmetic("-", operator.sub),
    **_arithmetic("*", operator.mul),
    **_arithmetic("/", _divide),
    **{
        (sign, kind, kind): _comparison(holds)
        for sign, holds in COMPARISONS.items()
        for kind in (float, str, Timestamp, Interval)
    },
    ("&&", float, float): _comparison(lambda left, right: bool(left and right)),
    ("||", float, float): _comparison(lambda left, right: bool(left or right)),
    ("!", float): Operation(float, lambda number: float(not number)),
    ("-", float): Operation(float, operator.neg),
    ("-", Interval): Operation(Interval, lambda span: Interval(-span.ticks)),
    ("*", float, Interval): Operation(Interval, lambda factor, span: _scaled(factor * span.ticks)),
    ("*", Interval, float): Operation(Interval, lambda span, factor: _scaled(factor * span.ticks)),
    ("/", Interval, float): Operation(Interval, lambda span, divisor: _scaled(_divide(span.ticks, divisor))),
    ("+", Interval, Interval): Operation(Interval, lambda left, right: Interval(left.ticks + right.ticks)),
    ("-", Interval, Interval): Operation(Interval, lambda left, right: Interval(left.ticks - right.ticks)),
    ("+", Timestamp, Interval): Operation(Timestamp, lambda left, right: Timestamp(left.ticks + right.ticks)),
    ("+", Interval, Timestamp): Operation(Timestamp, lambda left, right: Timestamp(left.ticks + right.ticks)),
    ("-", Timestamp, Timestamp): Operation(Interval, lambda left, right: Interval(left.ticks - right.ticks)),
}


def operation(sign: str, *operands: type) -> Operation:
    if found := _OPERATIONS.get((sign, *operands)):
        return found
    hint = ""
    if (sign, *operands) == ("-", Timestamp, Interval):
        hint = "; add the negated interval instead"
    elif tuple in operands:
        hint = "; reduce the vector with max(0, ...) or the like"
    types = " and ".join(f"a {TYPE_NAMES[kind]}" for kind in operands)
    raise Fault(f"Operator {sign} does not apply to {types}{hint}")


def is_settled(sign: str, left: Value) -> bool:
    """Whether the left operand alone decides a logical operator."""
    if sign == "&&":
        return left == 0
    return sign == "||" and isinstance(left, float) and left != 0
