"""Runs an autoscale formula once against a pool's state, to get the pool's targets."""

import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from poolkeeper.formula import symbols
from poolkeeper.formula.errors import Fault, Position
from poolkeeper.formula.functions import EmptyVector
from poolkeeper.formula.interpreter import Interpreter
from poolkeeper.formula.results import format_results
from poolkeeper.formula.samples import History
from poolkeeper.formula.state import PoolState
from poolkeeper.formula.syntax import AssignmentStatement, Formula, MethodCall
from poolkeeper.formula.values import Timestamp, Value, finite, wrong_type


@dataclass(frozen=True)
class Evaluation:
    """The outcome of one run of a formula: the targets, the formula's own variables, and Azure's `results` text."""

    target_dedicated: int
    target_low_priority: int
    deallocation: str
    variables: Mapping[str, Value]
    results: str


def evaluate(
    formula: Formula, state: PoolState, rng: random.Random | None = None, *, empty_result: float | None = None
) -> Evaluation:
    """Run a formula against a pool. `rng` feeds `rand()`.

    `max()` and the like of an empty vector fail the run, unless `empty_result` gives them a value.
    """
    run = _Run(state, rng, empty_result)
    with suppress(_Stopped):
        for statement in formula.statements:
            if isinstance(statement, AssignmentStatement):
                run.assign(statement)
            else:
                run.value_of(statement)
    return run.outcome()


class _Stopped(Exception):
    """The formula called stop()."""


class _Run(Interpreter):
    """One run of a formula, with the variables that it has set so far."""

    def __init__(self, state: PoolState, rng: random.Random | None, empty_result: float | None) -> None:
        self._state = state
        self._empty_result = empty_result
        self._random = rng.random if rng else random.random
        self._user: dict[str, Value] = {}
        self._service: dict[str, Value] = {symbols.DEALLOCATION: symbols.DEFAULT_DEALLOCATION}
        self._assignments: dict[str, AssignmentStatement] = {}

    def read(self, name: str) -> Value:
        if name in self._user:
            return self._user[name]
        if name in symbols.CONSTANTS:
            return symbols.CONSTANTS[name]
        name = symbols.ALIASES.get(name, name)
        if name in self._service:
            return self._service[name]
        if name in symbols.POOL_NUMBERS:
            return finite(float(getattr(self._state, symbols.POOL_NUMBERS[name])))
        if name in symbols.METRICS:
            return max(History(name, self._state).newest(1), default=0.0)
        raise symbols.undefined_symbol(name)

    def call_method(self, node: MethodCall) -> Value:
        try:
            metric = symbols.sampled_metric(node.owner, node.method)
        except Fault as fault:
            raise fault.at(node.owner.position) from None
        history = History(metric, self._state)
        return history.call(node.method, [self.value_of(argument) for argument in node.arguments])

    def call_function(self, name: str, arguments: Sequence[Value]) -> Value:
        if arguments:
            try:
                return super().call_function(name, arguments)
            except EmptyVector:
                if self._empty_result is None:
                    raise
                return finite(float(self._empty_result))
        if name == "stop":
            raise _Stopped
        if name == "rand":
            return self._random()
        return Timestamp.from_epoch(self._state.now)

    def assign(self, statement: AssignmentStatement) -> None:
        try:
            name = symbols.assigned_variable(statement.name)
            value = self.value_of(statement.value)
            if name in symbols.WRITABLE:
                self._assign_service_variable(name, value, statement)
            else:
                self._user[name] = value
        except Fault as fault:
            raise fault.at(statement.position) from None

    def _assign_service_variable(self, name: str, value: Value, statement: AssignmentStatement) -> None:
        if type(value) is not symbols.WRITABLE[name]:
            raise wrong_type(statement.name, symbols.WRITABLE[name], type(value))
        if name == symbols.DEALLOCATION:
            symbols.require_deallocation_option(value)
        if not symbols.is_outranked(statement, self._assignments.get(name)):
            self._service[name] = value
            self._assignments[name] = statement

    def outcome(self) -> Evaluation:
        dedicated, low_priority = map(self._node_count, symbols.TARGETS)
        deallocation = str(self._service[symbols.DEALLOCATION])
        results = format_results(dedicated, low_priority, deallocation, self._user)
        return Evaluation(dedicated, low_priority, deallocation, self._user, results)

    def _node_count(self, target: str) -> int:
        try:
            return symbols.node_count(target, cast(float, self.read(target)))
        except Fault as fault:
            assignment = self._assignments.get(target)
            raise fault.at(assignment.position if assignment else Position(1, 1)) from None
