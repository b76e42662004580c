"""Static analysis of Azure autoscale formulas: what `checker.py` can know about a value without running the formula."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from poolkeeper.formula.lengths import Length, LengthGuard, Measure, Window
from poolkeeper.formula.operators import COMPARISONS
from poolkeeper.formula.values import Value

_ZERO_OR_ONE: frozenset[Value] = frozenset({0.0, 1.0})
_MIRRORED = {"<": ">", "<=": ">=", "==": "==", "!=": "!=", ">=": "<=", ">": "<"}
_NEGATED = {"<": ">=", "<=": ">", "==": "!=", "!=": "==", ">=": "<", ">": "<="}
_ONE_VALUE = Length(1)


class PercentGuard(NamedTuple):
    """Proof that a window holds at least a certain percentage of its samples."""

    window: Window
    percent_identity: int
    percent: float | None


Guard: TypeAlias = PercentGuard | LengthGuard


class Ordering(NamedTuple):
    """What a comparison shows if it holds: `larger` is at least `smaller`. If it fails, the reverse is true."""

    larger: "Fact"
    smaller: "Fact"


@dataclass(frozen=True, eq=False, repr=False)
class Fact:
    """What is known about the value of one expression, whatever the pool.

    Each field's default means that nothing is known, except that `length` must be set for a vector.
    """

    # Equal for expressions that are sure to have the same value.
    identity: int
    # The types that the value can have: several when branches differ, and none for stop().
    types: tuple[type, ...]
    # Every possible value, where that is a short list.
    options: frozenset[Value] | None = None
    whole: bool = False
    non_negative: bool = False
    at_most: float = math.inf
    # True for the result of GetSample(1).
    single_sample: bool = False
    # How many numbers the value adds to a list of arguments.
    length: Length = _ONE_VALUE
    # The samples or vectors that can't be empty if the value is large enough.
    measures: frozenset[Measure] = frozenset()
    # For the result of len() or Count(), the length that was counted.
    counted: Length | None = None
    # True for a value such as min(50, samples). A new pool has no samples, so the result is 50.
    is_cap_when_new: bool = False
    # The value depends on how many samples there are.
    counts_samples: bool = False
    # The metrics that the value depends on.
    metrics: frozenset[str] = frozenset()
    # The targets that would not be lowered by being set to this value.
    targets_not_lowered: frozenset[str] = frozenset()
    # The identities of other values that this value is no less than, ignoring any fixed cap.
    at_least: frozenset[int] = frozenset()
    ordering: Ordering | None = None
    # The windows whose sample percentage is at least this value.
    coverage: frozenset[Window] = frozenset()
    # What is proved when the value is true, and when it is false.
    if_true: frozenset[Guard] = frozenset()
    if_false: frozenset[Guard] = frozenset()
    # For the result of `?:`, the condition and both branches.
    choice: "tuple[Fact, Fact, Fact] | None" = None

    @property
    def constant(self) -> Value | None:
        return next(iter(self.options)) if self.options and len(self.options) == 1 else None

    @property
    def number(self) -> float | None:
        return constant if isinstance(constant := self.constant, float) else None

    @property
    def lowest(self) -> float:
        numbers = [option for option in self.options or () if isinstance(option, float)]
        return min(numbers, default=0.0 if self.non_negative else -math.inf)

    @property
    def may_be_empty(self) -> bool:
        return self.length.at_least == 0

    def measuring(self, *measures: Measure) -> "Fact":
        """A copy of this fact for a number that shows whether the measured vectors have values."""
        proved = [measure.guards_if_changed() for measure in measures if measure.when_empty == 0]
        return replace(self, measures=frozenset(measures), if_true=frozenset[Guard]().union(*proved))

    def counting(self, length: Length) -> "Fact":
        """A copy of this fact for a number that is the length of a vector."""
        count = replace(self, whole=True, non_negative=True, counts_samples=True, counted=length)
        return count if length.source is None else count.measuring(Measure(length.source, per_value=1))

    def can_be(self, truth: bool) -> bool:
        return self.options is None or any(bool(option) == truth for option in self.options)

    def guards(self, truth: bool) -> frozenset[Guard]:
        """What is proved if the value is true, or if it is false."""
        return self.if_true if truth else self.if_false


class Facts:
    """Makes facts, giving the same identity to the same computation."""

    def __init__(self) -> None:
        self._identities: dict[Hashable, int] = {}

    def derived(self, key: Hashable, types: Iterable[type], sources: Sequence[Fact] = ()) -> Fact:
        """A fact with only its types, and what it inherits from `sources`. `key` names the computation."""
        computation = (key, *(source.identity for source in sources))
        return Fact(
            self._identities.setdefault(computation, len(self._identities)),
            tuple(dict.fromkeys(types)),
            metrics=frozenset().union(*(source.metrics for source in sources)),
            is_cap_when_new=any(source.is_cap_when_new for source in sources),
            counts_samples=any(source.counts_samples for source in sources),
        )

    def constant(self, value: Value) -> Fact:
        return replace(
            self.derived(("constant", value), [type(value)]),
            options=frozenset({value}),
            whole=isinstance(value, float) and value.is_integer(),
            non_negative=isinstance(value, float) and value >= 0,
            at_most=value if isinstance(value, float) else math.inf,
        )

    def count(self, key: Hashable, sources: Sequence[Fact] = ()) -> Fact:
        """The fact for a whole number that is not negative."""
        return replace(self.derived(key, [float], sources), whole=True, non_negative=True)

    def length_of(self, arguments: Sequence[Fact]) -> Length:
        """The length of the one vector that a list of arguments is flattened into."""
        if len(arguments) == 1:
            return arguments[0].length
        return Length(
            sum(argument.length.at_least for argument in arguments),
            self.derived("list", [tuple], arguments).identity,
            frozenset().union(*(argument.length.sources for argument in arguments)),
        )

    def operated(self, sign: str, types: Iterable[type], operands: Sequence[Fact]) -> Fact:
        """The fact for the result of an operator."""
        result = self.derived(sign, types, operands)
        if sign in COMPARISONS or sign in ("&&", "||", "!"):
            return _test_result(result, sign, operands)
        left = operands[0]
        right = operands[-1]
        not_lowered = [base for base, other in [(left, right), (right, left)] if _never_lowers(sign, other)]
        return replace(
            result,
            whole=left.whole and right.whole and (sign != "/" or right.number == 1),
            non_negative=left.non_negative and right.non_negative and sign != "-",
            targets_not_lowered=frozenset().union(*(base.targets_not_lowered for base in not_lowered)),
            length=left.length._replace(includes=left.length.includes | right.length.sources),
        )

    def called(self, function: str, types: Iterable[type], arguments: Sequence[Fact]) -> Fact:
        """The fact for the result of a function call."""
        result = self.derived(function, types, arguments)
        if tuple in result.types:
            return replace(result, length=self.length_of(arguments))
        result = result.measuring(*self._measures(function, arguments))
        whole = all(argument.whole for argument in arguments)
        non_negative = all(argument.non_negative for argument in arguments)
        match function, arguments:
            case "len", _:
                return result.counting(self.length_of(arguments))
            case "ceil" | "floor" | "round", [number]:
                return replace(
                    result,
                    whole=True,
                    non_negative=non_negative,
                    targets_not_lowered=number.targets_not_lowered,
                    at_least=_lower_bounds(number),
                )
            case "max", _:
                return self._largest(replace(result, whole=whole), arguments)
            case "min", _:
                return self._smallest(replace(result, whole=whole, non_negative=non_negative), arguments)
            case "sum" | "range", _:
                return replace(result, whole=whole, non_negative=non_negative)
            case "val", [vector, _]:
                return replace(result, whole=vector.whole, non_negative=vector.non_negative)
            case "avg", _:
                one_value = len(arguments) == 1 and arguments[0].single_sample
                return replace(result, whole=whole and one_value, non_negative=non_negative)
            case _:
                return result

    def _measures(self, function: str, arguments: Sequence[Fact]) -> list[Measure]:
        """What the result of a call can show about the lengths of vectors."""
        if function == "min" and all(argument.non_negative for argument in arguments):
            return [measure for argument in arguments for measure in argument.measures if measure.when_empty == 0]
        numbers = [argument.number for argument in arguments if argument.number is not None]
        vectors = [argument for argument in arguments if argument.number is None]
        if not vectors or any(vector.types != (tuple,) for vector in vectors):
            return []
        source = self.length_of(vectors).source
        if source is not None and function == "max" and numbers:
            return [Measure(source, when_empty=max(numbers))]
        if source is not None and function in ("sum", "norm") and not numbers:
            return [Measure(source)]
        return []

    def _largest(self, result: Fact, arguments: Sequence[Fact]) -> Fact:
        at_most = max(argument.at_most for argument in arguments)
        # Formulas that a tool generates may fix a target with equal limits, as in max(0, min(demand, 0)).
        if any(argument.number == at_most for argument in arguments):
            return replace(self.constant(at_most), metrics=result.metrics)
        return replace(
            result,
            at_most=at_most,
            non_negative=any(argument.non_negative for argument in arguments),
            targets_not_lowered=frozenset[str]().union(*(argument.targets_not_lowered for argument in arguments)),
            at_least=frozenset[int]().union(*map(_lower_bounds, arguments)),
        )

    def _smallest(self, result: Fact, arguments: Sequence[Fact]) -> Fact:
        at_most = min(argument.at_most for argument in arguments)
        if result.non_negative and at_most == 0:
            return replace(self.constant(0.0), metrics=result.metrics)
        # A fixed cap is not a scale-in policy, any more than a fixed target is.
        varying = [argument for argument in arguments if argument.constant is None]
        all_missing = all(argument.may_be_empty or argument.is_cap_when_new for argument in varying)
        return replace(
            result,
            at_most=at_most,
            targets_not_lowered=frozenset.intersection(*(argument.targets_not_lowered for argument in varying))
            if varying
            else frozenset(),
            at_least=frozenset.intersection(*map(_lower_bounds, varying)) if varying else frozenset(),
            is_cap_when_new=bool(varying) and all_missing and 0 < at_most < math.inf,
            coverage=frozenset[Window]().union(*(argument.coverage for argument in arguments)),
        )

    def chosen(self, condition: Fact, then: Fact, otherwise: Fact) -> Fact:
        """The fact for `condition ? then : otherwise`."""
        result = self.derived("?", then.types + otherwise.types, [condition, then, otherwise])
        branches = [
            (truth, branch)
            for truth, branch in [(True, then), (False, otherwise)]
            if condition.can_be(truth) and branch.types
        ]
        possible = [branch for _, branch in branches]
        if not possible:
            return result
        if len(possible) == 1:
            return replace(possible[0], types=result.types, metrics=result.metrics)

        def guards(outcome: bool) -> frozenset[Guard]:
            ways = [
                condition.guards(truth) | branch.guards(outcome) for truth, branch in branches if branch.can_be(outcome)
            ]
            return frozenset.intersection(*ways) if ways else frozenset()

        return replace(
            result,
            options=then.options | otherwise.options if then.options and otherwise.options else None,
            whole=then.whole and otherwise.whole,
            non_negative=then.non_negative and otherwise.non_negative,
            targets_not_lowered=_targets_not_lowered(condition, then, otherwise, True)
            & _targets_not_lowered(condition, otherwise, then, False),
            is_cap_when_new=not condition.counts_samples
            and any(branch.is_cap_when_new and not condition.guards(truth) for truth, branch in branches),
            length=Length(
                min(then.length.at_least, otherwise.length.at_least),
                result.identity if tuple in result.types else None,
                then.length.sources & otherwise.length.sources,
            ),
            if_true=guards(True),
            if_false=guards(False),
            choice=(condition, then, otherwise),
        )


def _test_result(result: Fact, sign: str, operands: Sequence[Fact]) -> Fact:
    """Adds to `result` what is known about a comparison or a logical operator."""
    if_true, if_false = _guards(sign, operands)
    if sign in COMPARISONS:
        if_true |= _length_guards(sign, *operands)
        if_false |= _length_guards(_NEGATED[sign], *operands)
    test = replace(result, options=_ZERO_OR_ONE, whole=True, non_negative=True, is_cap_when_new=False)
    return replace(test, if_true=if_true, if_false=if_false, ordering=_ordering(sign, operands))


def _never_lowers(sign: str, operand: Fact) -> bool:
    """Whether adding this operand, or multiplying by it, leaves a node count at least as large."""
    if sign == "+":
        return operand.non_negative
    return sign == "*" and (operand.number or 0) >= 1


def _lower_bounds(fact: Fact) -> frozenset[int]:
    """The identities of the values that a value is no less than, its own included."""
    return fact.at_least | {fact.identity}


def _ordering(sign: str, operands: Sequence[Fact]) -> Ordering | None:
    if sign in (">", ">="):
        return Ordering(*operands)
    if sign in ("<", "<="):
        return Ordering(*reversed(operands))
    return None


def _targets_not_lowered(condition: Fact, branch: Fact, other: Fact, truth: bool) -> frozenset[str]:
    """The targets that a branch would not lower when it is taken."""
    if (branch.number or 0) > 0 and other.choice is None:
        # As in `busy ? 10 : $TargetDedicatedNodes`: the target goes to one fixed size, and is never lowered from there.
        return other.targets_not_lowered
    if condition.ordering:
        larger, smaller = condition.ordering if truth else reversed(condition.ordering)
        if larger.identity in _lower_bounds(branch):
            return branch.targets_not_lowered | smaller.targets_not_lowered
    return branch.targets_not_lowered


def _length_guards(sign: str, left: Fact, right: Fact) -> frozenset[LengthGuard]:
    """What a comparison proves about the lengths of vectors when it holds."""
    proved: set[LengthGuard] = set()
    for number, relation, threshold in [(left, sign, right), (right, _MIRRORED[sign], left)]:
        for measure in number.measures:
            if relation in (">", ">=", "=="):
                proved |= measure.guards_from(threshold.lowest, exceeded=relation == ">")
            elif relation == "!=" and threshold.number == measure.when_empty:
                proved |= measure.guards_if_changed()
    return frozenset(proved)


def _guards(sign: str, operands: Sequence[Fact]) -> tuple[frozenset[Guard], frozenset[Guard]]:
    """What a test proves about sample windows when it holds, and when it doesn't."""
    left = operands[0]
    right = operands[-1]
    if sign == "!":
        return left.if_false, left.if_true
    if sign == "&&":
        return left.if_true | right.if_true, left.if_false & right.if_false
    if sign == "||":
        return left.if_true & right.if_true, left.if_false | right.if_false
    if right.coverage or left.constant is not None:
        left, right = right, left
        sign = _MIRRORED[sign]
    if left.options == _ZERO_OR_ONE and right.number is not None:
        if_one = COMPARISONS[sign](1.0, right.number)
        if_zero = COMPARISONS[sign](0.0, right.number)
        if if_one != if_zero:
            return left.guards(if_one), left.guards(if_zero)
    proved = frozenset[Guard](PercentGuard(window, right.identity, right.number) for window in left.coverage)
    if sign in (">", ">=", "=="):
        return proved, frozenset()
    return frozenset(), proved
