"""One numeric expression over plain variables: the part of the language that stepwise rules use."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import cast

from poolkeeper.formula import syntax
from poolkeeper.formula.errors import Fault, did_you_mean
from poolkeeper.formula.functions import FUNCTIONS, result_type
from poolkeeper.formula.interpreter import Interpreter
from poolkeeper.formula.parser import parse_lone_expression
from poolkeeper.formula.values import Value

# The functions left out need a clock, random numbers, a vector, or a formula to stop.
_RULE_FUNCTIONS = FUNCTIONS - {"time", "rand", "stop", "val", "percentile"}


@dataclass(frozen=True)
class Expression:
    """The parsed condition or demand of a stepwise rule. `names` are the variables that it reads."""

    text: str
    names: frozenset[str]
    _root: syntax.Term = field(repr=False, compare=False)

    def evaluate(self, values: Mapping[str, float]) -> float:
        """Returns a finite number, or raises FormulaError. True is 1, and false is 0."""
        return cast(float, _PlainScope(values).value_of(self._root))


def parse_expression(text: str, variables: Collection[str]) -> Expression:
    root = parse_lone_expression(text)
    names = set()
    for node, _ in syntax.walk(root):
        try:
            _require_numeric(node, variables)
        except Fault as fault:
            raise fault.at(node.position) from None
        if isinstance(node, syntax.Name):
            names.add(node.name)
    return Expression(text, frozenset(names), root)


def _require_numeric(node: syntax.Term | syntax.AssignmentStatement, variables: Collection[str]) -> None:
    match node:
        case syntax.Name(name=name) if name not in variables:
            hint = did_you_mean(name, variables) or f" (a rule can read: {', '.join(sorted(variables)) or 'nothing'})"
            raise Fault(f"Undefined symbol: {name}{hint}")
        case syntax.Literal(value=str()):
            raise Fault("A rule can't use strings")
        case syntax.Member(member=name) | syntax.MethodCall(method=name):
            raise Fault(f"A rule can't use .{name}: its variables are plain numbers")
        case syntax.Call(function=name):
            if name not in FUNCTIONS:
                raise Fault(f"Unknown function: {name}{did_you_mean(name, _RULE_FUNCTIONS)}")
            if name not in _RULE_FUNCTIONS:
                raise Fault(f"A rule can't use {name}()")
            if result_type(name, (float,) * len(node.arguments)) is not float:
                raise Fault(f"In a rule, {name}() takes one number")


class _PlainScope(Interpreter):
    def __init__(self, values: Mapping[str, float]) -> None:
        self._values = values

    def read(self, name: str) -> Value:
        if name not in self._values:
            raise Fault(f"No value was given for {name}")
        if not math.isfinite(value := self._values[name]):
            raise Fault(f"{name} is {value}, not a finite number")
        return float(value)
