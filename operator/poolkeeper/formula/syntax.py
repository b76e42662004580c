"""The tree that a formula parses to. Nodes are immutable, so cached parses can be shared."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from poolkeeper.formula.errors import Position


@dataclass(frozen=True, slots=True)
class Literal:
    """A number or a string that is written in the formula."""

    position: Position
    value: float | str


@dataclass(frozen=True, slots=True)
class Name:
    """A use of a variable or a constant."""

    position: Position
    name: str


@dataclass(frozen=True, slots=True)
class Prefix:
    """A unary operator, `-` or `!`, with its operand."""

    position: Position
    operator: str
    operand: "Term"


class Link(NamedTuple):
    """One operator of a Chain, with the operand on its right."""

    position: Position
    operator: str
    operand: "Term"


@dataclass(frozen=True, slots=True)
class Chain:
    """A run of binary operators of one precedence, which are applied from the left."""

    position: Position
    first: "Term"
    links: tuple[Link, ...]


class Case(NamedTuple):
    """One `condition ? result` pair of a Conditional."""

    position: Position
    condition: "Term"
    result: "Term"


@dataclass(frozen=True, slots=True)
class Conditional:
    """`a ? b : c ? d : e`, whose value is the result of the first case that holds."""

    position: Position
    cases: tuple[Case, ...]
    otherwise: "Term"


@dataclass(frozen=True, slots=True)
class Call:
    """A call of a built-in function, such as `max(a, b)`."""

    position: Position
    function: str
    arguments: tuple["Term", ...]


@dataclass(frozen=True, slots=True)
class Member:
    """A read of one part of a timestamp, such as `time().hour`."""

    position: Position
    owner: "Term"
    member: str


@dataclass(frozen=True, slots=True)
class MethodCall:
    """A call of a sample method, such as `$PendingTasks.GetSample(1)`.

    Its position is that of the opening parenthesis, where the service reports missing samples.
    """

    position: Position
    owner: "Term"
    method: str
    arguments: tuple["Term", ...]


Term: TypeAlias = Literal | Name | Prefix | Chain | Conditional | Call | Member | MethodCall


@dataclass(frozen=True, slots=True)
class AssignmentStatement:
    """A statement that sets a variable."""

    position: Position
    name: str
    value: Term


@dataclass(frozen=True, slots=True)
class Formula:
    """A whole parsed formula, as `parse` returns it and `evaluate` takes it."""

    statements: tuple[AssignmentStatement | Term, ...]


def children(node: AssignmentStatement | Term) -> tuple[Term, ...]:
    match node:
        case AssignmentStatement(value=only) | Prefix(operand=only) | Member(owner=only):
            return (only,)
        case Chain():
            return (node.first, *(link.operand for link in node.links))
        case Conditional():
            return (*(part for case in node.cases for part in (case.condition, case.result)), node.otherwise)
        case Call():
            return node.arguments
        case MethodCall():
            return (node.owner, *node.arguments)
        case _:
            return ()


def walk(root: AssignmentStatement | Term) -> Iterator[tuple[AssignmentStatement | Term, int]]:
    """Yields every node with its depth, from left to right. It can't recurse, since it finds trees that are too
    deep."""
    waiting = [(root, 0)]
    while waiting:
        node, depth = waiting.pop()
        yield node, depth
        waiting.extend((child, depth + 1) for child in reversed(children(node)))
