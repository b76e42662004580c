"""The value of an expression, in a scope that says what the names mean."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from poolkeeper.formula import syntax
from poolkeeper.formula.errors import Fault
from poolkeeper.formula.functions import apply_function, require_function, result_type
from poolkeeper.formula.operators import is_settled, operation
from poolkeeper.formula.times import member_reader
from poolkeeper.formula.values import Timestamp, Value, wrong_type

# A logarithm of a list can double a vector in every statement, which would exhaust memory and hold up the caller.
MAX_VECTOR_WORK = 1_000_000


class Interpreter:
    """Evaluates operators and pure functions. A subclass supplies the names, and whatever else needs a pool."""

    _vector_work = 0

    def read(self, name: str) -> Value:
        raise NotImplementedError

    def call_method(self, node: syntax.MethodCall) -> Value:
        raise NotImplementedError

    def call_function(self, name: str, arguments: Sequence[Value]) -> Value:
        return apply_function(name, arguments)

    def value_of(self, node: syntax.Term) -> Value:
        try:
            return _RULES[type(node)](self, node)
        except Fault as fault:
            raise fault.at(node.position) from None

    def _prefix(self, node: syntax.Prefix) -> Value:
        operand = self.value_of(node.operand)
        return operation(node.operator, type(operand)).apply(operand)

    def _chain(self, node: syntax.Chain) -> Value:
        left = self.value_of(node.first)
        for position, sign, operand in node.links:
            if is_settled(sign, left):
                return float(bool(left))
            right = self.value_of(operand)
            try:
                self._count_vector_work(left)
                left = operation(sign, type(left), type(right)).apply(left, right)
            except Fault as fault:
                raise fault.at(position) from None
        return left

    def _conditional(self, node: syntax.Conditional) -> Value:
        for position, condition, result in node.cases:
            truth = self.value_of(condition)
            if not isinstance(truth, float):
                raise wrong_type("A condition", float, type(truth)).at(position)
            if truth:
                return self.value_of(result)
        return self.value_of(node.otherwise)

    def _call(self, node: syntax.Call) -> Value:
        require_function(node.function)
        arguments = [self._count_vector_work(self.value_of(argument)) for argument in node.arguments]
        result_type(node.function, tuple(map(type, arguments)))
        return self.call_function(node.function, arguments)

    def _member(self, node: syntax.Member) -> Value:
        owner = self.value_of(node.owner)
        return member_reader(type(owner), node.member)(cast(Timestamp, owner))

    def _count_vector_work(self, operand: Value) -> Value:
        if isinstance(operand, tuple):
            self._vector_work += len(operand)
            if self._vector_work > MAX_VECTOR_WORK:
                raise Fault(f"The formula works through more than {MAX_VECTOR_WORK} vector elements")
        return operand


_RULES: dict[type, Callable[[Interpreter, Any], Value]] = {
    syntax.Literal: lambda _, node: node.value,
    syntax.Name: lambda interpreter, node: interpreter.read(node.name),
    syntax.MethodCall: lambda interpreter, node: interpreter.call_method(node),
    syntax.Prefix: Interpreter._prefix,
    syntax.Chain: Interpreter._chain,
    syntax.Conditional: Interpreter._conditional,
    syntax.Call: Interpreter._call,
    syntax.Member: Interpreter._member,
}
