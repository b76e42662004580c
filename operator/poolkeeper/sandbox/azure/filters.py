"""The subset of OData's $filter that Batch understands."""

import operator
import re
from collections import deque
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from poolkeeper.sandbox.azure.wire import ServiceError

Predicate = Callable[[Any], bool]

_TOKEN = re.compile(r"(?:datetime)?'(?:[^']|'')*'|[\w/.:+-]+|\S", re.IGNORECASE)
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "ge", "gt", "le", "lt")}
_COMPARISONS["startswith"] = str.startswith


class Filterable(NamedTuple):
    """A property that $filter may test: how to read it, the operators that it allows, and its type."""

    read: Callable[[Any], Any]
    operators: str = "eq"
    kind: type = str


def ordered(read: Callable[[Any], Any], kind: type = datetime) -> Filterable:
    return Filterable(read, "eq ge gt le lt", kind)


def invalid_query(name: str, reason: str) -> ServiceError:
    return ServiceError(
        400, "InvalidQueryParameterValue", f"{name} is not valid.", QueryParameterName=name, Reason=reason
    )


def parse_filter(text: str, properties: Mapping[str, Filterable]) -> Predicate:
    parser = _Parser(text, properties)
    try:
        predicate = parser.disjunction()
        parser.expect("")
    except ValueError as error:
        raise invalid_query("$filter", str(error)) from None
    return predicate


class _Parser:
    def __init__(self, text: str, properties: Mapping[str, Filterable]) -> None:
        self._tokens: deque[str] = deque(_TOKEN.findall(text))
        self._properties = properties

    def disjunction(self) -> Predicate:
        terms = [self._conjunction()]
        while self._accept("or"):
            terms.append(self._conjunction())
        if len(terms) == 1:
            return terms[0]
        return lambda item: any(term(item) for term in terms)

    def expect(self, token: str) -> None:
        if (found := self._next()) != token:
            raise ValueError(f"Expected {token or 'the end'}, found {found or 'the end'}.")

    def _conjunction(self) -> Predicate:
        terms = [self._term()]
        while self._accept("and"):
            terms.append(self._term())
        if len(terms) == 1:
            return terms[0]
        return lambda item: all(term(item) for term in terms)

    def _term(self) -> Predicate:
        if self._accept("("):
            predicate = self.disjunction()
        elif self._accept("startswith"):
            self.expect("(")
            name = self._next()
            self.expect(",")
            predicate = self._comparison(name, "startswith", self._next())
        else:
            return self._comparison(self._next(), self._next(), self._next())
        self.expect(")")
        return predicate

    def _comparison(self, name: str, operator_name: str, literal: str) -> Predicate:
        if name not in self._properties or operator_name not in self._properties[name].operators.split():
            raise ValueError(f"'{name} {operator_name}' is not supported.")
        read, _, kind = self._properties[name]
        compare = _COMPARISONS[operator_name]
        wanted = _value(literal, kind)

        def matches(item: Any) -> bool:
            value = read(item)
            if value is None:
                return False
            if kind is str:
                value = value.lower()
            return bool(compare(value, wanted))

        return matches

    def _next(self) -> str:
        return self._tokens.popleft() if self._tokens else ""

    def _accept(self, token: str) -> bool:
        if not self._tokens or self._tokens[0] != token:
            return False
        self._tokens.popleft()
        return True


def _value(literal: str, kind: type) -> str | float:
    if kind is int:
        return int(literal)
    quoted = re.fullmatch("datetime'(.*)'" if kind is datetime else "'(.*)'", literal, re.IGNORECASE)
    if not quoted:
        raise ValueError(f"{literal} is not a {kind.__name__}.")
    if kind is str:
        return quoted[1].replace("''", "'").lower()
    moment = datetime.fromisoformat(quoted[1])
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
