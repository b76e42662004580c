"""Walks every branch of a formula with facts in place of values, to find what must fail and what might."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

from poolkeeper.formula import symbols, syntax
from poolkeeper.formula.errors import Fault, Position
from poolkeeper.formula.facts import Fact, Facts, Guard, PercentGuard
from poolkeeper.formula.functions import apply_function, require_function, result_type, values_needed
from poolkeeper.formula.lengths import Length, LengthGuard, Measure, NewestSamples, Window
from poolkeeper.formula.operators import operation
from poolkeeper.formula.samples import DEFAULT_REQUIRED_PERCENT, method_result_type, require_sensible_argument
from poolkeeper.formula.times import member_reader, parse_time
from poolkeeper.formula.values import Interval, Timestamp, Value, wrong_type

_PRESENT_SIZES = {
    **{target: target for target in symbols.TARGETS},
    "$CurrentDedicatedNodes": symbols.DEDICATED_TARGET,
    "$CurrentLowPriorityNodes": symbols.SPOT_TARGET,
}


class Setting(NamedTuple):
    """An assignment to a service variable, with what is known about the value."""

    assignment: syntax.AssignmentStatement
    fact: Fact


class Exit(NamedTuple):
    """One way in which a formula can end: at a stop(), or after its last statement."""

    # The service variables that are set by then.
    settings: dict[str, Setting]
    # The metrics that decide whether this stop(), or an earlier one, is called.
    stop_metrics: frozenset[str]
    # Whether only a pool that has samples reaches this exit.
    has_samples: bool


class UnguardedWindow(NamedTuple):
    """A GetSample call that fails the run if its window has too few samples, with no test before it."""

    position: Position
    metric: str
    percent: float | None


class ShortVector(NamedTuple):
    """A function or operator whose vector can have fewer values than it needs."""

    position: Position
    # The function's name, or the operator's sign.
    operation: str
    needed: int
    length: Length


@dataclass
class Findings:
    """Everything that the walk found, which the checker turns into warnings."""

    exits: list[Exit] = field(default_factory=list)
    unguarded_windows: list[UnguardedWindow] = field(default_factory=list)
    short_arguments: list[ShortVector] = field(default_factory=list)
    # Divisions by the length of a vector that can be empty.
    empty_divisors: list[ShortVector] = field(default_factory=list)
    # Arithmetic on two vectors, one of which can be empty while the other is not.
    empty_operands: list[ShortVector] = field(default_factory=list)


def infer(formula: syntax.Formula) -> Findings:
    walker = _Walker()
    for statement in formula.statements:
        walker.execute(statement)
    walker.end()
    return walker.findings


@dataclass(frozen=True)
class _Path:
    """What is known to hold at the point that the walk has reached."""

    reachable: bool = True
    truths: frozenset[tuple[int, bool]] = frozenset()
    guards: frozenset[Guard] = frozenset()
    metrics: frozenset[str] = frozenset()

    def assuming(self, condition: Fact, truth: bool) -> "_Path":
        return _Path(
            self.reachable and condition.can_be(truth) and (condition.identity, not truth) not in self.truths,
            self.truths | {(condition.identity, truth)},
            self.guards | condition.guards(truth),
            self.metrics | condition.metrics,
        )

    def joined(self, other: "_Path") -> "_Path":
        if not (self.reachable and other.reachable):
            return self if self.reachable else other
        return _Path(True, self.truths & other.truths, self.guards & other.guards, self.metrics & other.metrics)

    def narrowed(self, fact: Fact) -> Fact:
        """For the result of a `?:` whose condition this path has tested again, the branch that was taken."""
        while fact.choice:
            condition, then, otherwise = fact.choice
            if (condition.identity, True) in self.truths:
                fact = then
            elif (condition.identity, False) in self.truths:
                fact = otherwise
            else:
                break
        return fact

    def covers(self, window: Window, required: Fact) -> bool:
        """Whether the window is known to hold the required percentage of its samples."""
        percent = required.number
        return percent == 0 or any(
            guard.percent_identity == required.identity
            or (guard.percent is not None and percent is not None and guard.percent >= percent)
            for guard in self.guards
            if isinstance(guard, PercentGuard) and guard.window == window
        )

    def known_length(self, length: Length) -> Length:
        return length.given(guard for guard in self.guards if isinstance(guard, LengthGuard))


class _Walker:
    """Goes through a formula's statements, and collects findings."""

    def __init__(self) -> None:
        self.findings = Findings()
        self._facts = Facts()
        self._path = _Path()
        self._user: dict[str, Fact] = {}
        self._settings: dict[str, Setting] = {}
        self._stop_metrics = frozenset[str]()

    def execute(self, statement: syntax.AssignmentStatement | syntax.Term) -> None:
        if not isinstance(statement, syntax.AssignmentStatement):
            self.fact_of(statement)
            return
        try:
            name = symbols.assigned_variable(statement.name)
            fact = self.fact_of(statement.value)
            if name in symbols.WRITABLE:
                self._set(name, Setting(statement, fact))
            else:
                self._user[name] = fact
        except Fault as fault:
            raise fault.at(statement.position) from None

    def _set(self, name: str, setting: Setting) -> None:
        _require_type(setting.assignment.name, symbols.WRITABLE[name], setting.fact)
        if name == symbols.DEALLOCATION:
            for option in setting.fact.options or ():
                symbols.require_deallocation_option(option)
        earlier = self._settings.get(name)
        if not symbols.is_outranked(setting.assignment, earlier.assignment if earlier else None):
            self._settings[name] = setting

    def end(self) -> None:
        if not self._path.reachable:
            return
        settings = {name: Setting(at, self._path.narrowed(fact)) for name, (at, fact) in self._settings.items()}
        for name, (assignment, fact) in settings.items():
            try:
                symbols.node_count(name, fact.number or 0)
            except Fault as fault:
                raise fault.at(assignment.position) from None
        self._stop_metrics |= self._path.metrics
        self.findings.exits.append(Exit(settings, self._stop_metrics, bool(self._path.guards)))
        self._path = replace(self._path, reachable=False)

    def fact_of(self, node: syntax.Term) -> Fact:
        try:
            fact = _RULES[type(node)](self, node)
        except Fault as fault:
            raise fault.at(node.position) from None
        if tuple in fact.types:
            return replace(fact, length=self._path.known_length(fact.length))
        return fact

    def _literal(self, node: syntax.Literal) -> Fact:
        return self._facts.constant(node.value)

    def _name(self, node: syntax.Name) -> Fact:
        name = symbols.ALIASES.get(node.name, node.name)
        if name in self._user:
            return self._path.narrowed(self._user[name])
        if name in self._settings:
            return self._path.narrowed(self._settings[name].fact)
        if name in symbols.CONSTANTS:
            return self._facts.constant(symbols.CONSTANTS[name])
        if name == symbols.DEALLOCATION:
            return self._facts.constant(symbols.DEFAULT_DEALLOCATION)
        if name in symbols.POOL_NUMBERS:
            targets_not_lowered = frozenset({_PRESENT_SIZES[name]} if name in _PRESENT_SIZES else ())
            return replace(self._facts.count(name), targets_not_lowered=targets_not_lowered)
        if name in symbols.METRICS:
            return _sampled(self._facts.derived(name, [float]), name)
        raise symbols.undefined_symbol(name, [*symbols.SERVICE_NAMES, *self._user])

    def _prefix(self, node: syntax.Prefix) -> Fact:
        return self._operate(node.operator, [self.fact_of(node.operand)])

    def _chain(self, node: syntax.Chain) -> Fact:
        left = self.fact_of(node.first)
        for position, sign, operand in node.links:
            try:
                if sign in ("&&", "||"):
                    left = self._logical(sign, left, operand)
                else:
                    right = self.fact_of(operand)
                    self._record_if_operand_empty(position, sign, left, right)
                    left = self._operate(sign, [left, right])
            except Fault as fault:
                raise fault.at(position) from None
        return left

    def _record_if_operand_empty(self, position: Position, sign: str, left: Fact, right: Fact) -> None:
        if not self._path.reachable:
            return
        if sign == "/" and right.counted and self._path.known_length(right.counted).at_least == 0:
            self.findings.empty_divisors.append(ShortVector(position, sign, 1, right.counted))
        if left.types == right.types == (tuple,) and not left.length.matches(right.length):
            empty = left if left.may_be_empty else right
            if empty.may_be_empty:
                self.findings.empty_operands.append(ShortVector(position, sign, 1, empty.length))

    def _logical(self, sign: str, left: Fact, operand: syntax.Term) -> Fact:
        before = self._path
        evaluates_right_if = sign == "&&"
        # The service may not short-circuit, so the left side guards no window on the right.
        self._path = replace(before.assuming(left, evaluates_right_if), guards=before.guards)
        right = self.fact_of(operand)
        self._path = before
        short_circuit_value = float(not evaluates_right_if)
        if not right.types:
            right = self._facts.constant(short_circuit_value)
        result = self._operate(sign, [left, right])
        if left.can_be(evaluates_right_if):
            return result
        return self._facts.constant(short_circuit_value)

    def _operate(self, sign: str, operands: Sequence[Fact]) -> Fact:
        types = [operation(sign, *kinds).result for kinds in product(*(operand.types for operand in operands))]
        if sign == "/" and operands[1].number == 0 and self._path.reachable:
            raise Fault("Division by zero")
        result = self._facts.operated(sign, types, operands)
        return self._folded(result, operands, lambda values: operation(sign, *map(type, values)).apply(*values))

    def _folded(self, result: Fact, sources: Sequence[Fact], compute: Callable[[list[Any]], Value]) -> Fact:
        """The result as a constant, if all of its sources are constants."""
        values = [source.constant for source in sources]
        if None in values or len(result.types) != 1 or not self._path.reachable:
            return result
        value = compute(values)
        # Vectors stay symbolic, since a formula can make them grow without bound.
        if isinstance(value, tuple):
            return result
        return replace(self._facts.constant(value), metrics=result.metrics)

    def _conditional(self, node: syntax.Conditional) -> Fact:
        cases = []
        after = _Path(reachable=False)
        for position, test, branch in node.cases:
            condition = self.fact_of(test)
            try:
                _require_type("A condition", float, condition)
            except Fault as fault:
                raise fault.at(position) from None
            before = self._path
            self._path = before.assuming(condition, True)
            cases.append((condition, self.fact_of(branch)))
            after = after.joined(self._path)
            self._path = before.assuming(condition, False)
        result = self.fact_of(node.otherwise)
        self._path = after.joined(self._path)
        for condition, then in reversed(cases):
            result = self._facts.chosen(condition, then, result)
        return result

    def _call(self, node: syntax.Call) -> Fact:
        name = node.function
        require_function(name)
        arguments = [self.fact_of(argument) for argument in node.arguments]
        types = [result_type(name, kinds) for kinds in _type_variants(arguments)]
        if name == "stop":
            self.end()
            return self._facts.derived(name, [])
        if not arguments:
            return self._facts.derived(node.position if name == "rand" else name, types)
        if name == "time":
            for text in sorted(map(str, arguments[0].options or ())):
                parse_time(text)
        if types:
            self._record_if_too_short(node, arguments)
        result = self._facts.called(name, types, arguments)
        return self._folded(result, arguments, lambda values: apply_function(name, values))

    def _record_if_too_short(self, node: syntax.Call, arguments: Sequence[Fact]) -> None:
        values = arguments[:1] if node.function in ("val", "percentile") else arguments
        needed = _values_needed_for_index(arguments[1]) if node.function == "val" else values_needed(node.function)
        length = self._path.known_length(self._facts.length_of(values))
        if length.at_least < needed and self._path.reachable:
            self.findings.short_arguments.append(ShortVector(node.position, node.function, needed, length))

    def _member(self, node: syntax.Member) -> Fact:
        owner = self.fact_of(node.owner)
        for kind in owner.types:
            member_reader(kind, node.member)
        return self._facts.count(node.member, [owner])

    def _method_call(self, node: syntax.MethodCall) -> Fact:
        """The fact for a call of a sample method, such as `$PendingTasks.GetSample(1)`."""
        try:
            metric = symbols.sampled_metric(node.owner, node.method)
        except Fault as fault:
            raise fault.at(node.owner.position) from None
        arguments = [self.fact_of(argument) for argument in node.arguments]
        types = [method_result_type(node.method, kinds) for kinds in _type_variants(arguments)]
        for index, argument in enumerate(arguments):
            if argument.constant is not None and self._path.reachable:
                require_sensible_argument(argument.constant, index)
        result = self._facts.derived((metric, node.method), types, arguments)
        if node.method == "GetSample":
            self._record_if_unguarded(node.position, metric, arguments)
            length = self._read_samples(metric, arguments, result.identity)
            return replace(_sampled(result, metric), single_sample=arguments[0].number == 1, length=length)
        if node.method == "GetSamplePercent":
            window = _window(metric, arguments)
            return replace(result, non_negative=True, coverage=frozenset({window})).measuring(_percent_of(window))
        if node.method == "Count":
            return result.counting(Length(0, NewestSamples(metric, math.inf)))
        return result

    def _read_samples(self, metric: str, arguments: Sequence[Fact], identity: int) -> Length:
        """The length of a GetSample call's result."""
        bounds = _bounds(arguments)
        if not bounds:
            count = arguments[0]
            fewest = NewestSamples(metric, max(0.0, count.lowest))
            includes = frozenset({fewest, NewestSamples(metric, min(1.0, fewest.limit))})
            return Length(0, identity if count.number is None else fewest, includes)
        window = _window(metric, bounds)
        required = arguments[-1].lowest if len(bounds) < len(arguments) else DEFAULT_REQUIRED_PERCENT
        # The run gets past this call only if the window has the share of samples that it asks for.
        proved = _percent_of(window).guards_from(required, exceeded=False)
        self._path = replace(self._path, guards=self._path.guards | proved)
        return Length(0, window)

    def _record_if_unguarded(self, position: Position, metric: str, arguments: Sequence[Fact]) -> None:
        bounds = _bounds(arguments)
        if not bounds or not self._path.reachable:
            return
        required = arguments[-1] if len(bounds) < len(arguments) else self._facts.constant(DEFAULT_REQUIRED_PERCENT)
        if not self._path.covers(_window(metric, bounds), required):
            self.findings.unguarded_windows.append(UnguardedWindow(position, metric, required.number))


def _require_type(what: str, wanted: type, fact: Fact) -> None:
    for kind in fact.types:
        if kind is not wanted:
            raise wrong_type(what, wanted, kind)


def _type_variants(arguments: Sequence[Fact]) -> list[tuple[type, ...]]:
    """The arguments' types, varied one argument at a time: all combinations could be exponentially many."""
    if not all(argument.types for argument in arguments):
        return []
    usual = tuple(argument.types[0] for argument in arguments)
    return [usual] + [
        (*usual[:index], kind, *usual[index + 1 :])
        for index, argument in enumerate(arguments)
        for kind in argument.types[1:]
    ]


def _sampled(fact: Fact, metric: str) -> Fact:
    whole = metric not in symbols.FRACTIONAL_METRICS
    return replace(fact, whole=whole, non_negative=True, metrics=fact.metrics | {metric})


def _values_needed_for_index(index: Fact) -> int:
    if index.number == 0:
        # The service is known to get past val(v, 0) of an empty vector.
        return 0
    return int(max(0.0, index.lowest)) + 1


def _bounds(arguments: Sequence[Fact]) -> list[Fact]:
    return [argument for argument in arguments if {Interval, Timestamp} & set(argument.types)]


def _window(metric: str, bounds: Sequence[Fact]) -> Window:
    identities = frozenset(bound.identity for bound in bounds if bound.constant != Interval(0))
    ages = [bound.constant.ticks for bound in bounds if isinstance(bound.constant, Interval)]
    if not ages or len(ages) < len(bounds):
        return Window(metric, identities, None)
    near = min(ages) if len(ages) == 2 else 0
    return Window(metric, identities, (near, max(ages)))


def _percent_of(window: Window) -> Measure:
    return Measure(window, per_value=window.percent_per_sample)


_RULES: dict[type, Callable[[_Walker, Any], Fact]] = {
    syntax.Literal: _Walker._literal,
    syntax.Name: _Walker._name,
    syntax.Prefix: _Walker._prefix,
    syntax.Chain: _Walker._chain,
    syntax.Conditional: _Walker._conditional,
    syntax.Call: _Walker._call,
    syntax.Member: _Walker._member,
    syntax.MethodCall: _Walker._method_call,
}
