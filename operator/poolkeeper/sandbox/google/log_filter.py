"""The part of Cloud Logging's query language that a reader of tasks' output needs."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp
from lark import Lark, LarkError, Token, Tree

from poolkeeper.sandbox.google.job_filter import COMPARISONS
from poolkeeper.sandbox.google.wire import RpcError

# An entry's fields by their path, with times in nanoseconds. A field that is left out passes every test, so that
# a whole job or task can be ruled out from a few fields. A field that is None fails every test.
Fields = Mapping[str, str | int | None]
Predicate = Callable[[Fields], bool]

_LONGEST_FILTER = 20_000
_TIMES = ("timestamp", "receiveTimestamp")
# OR binds tighter than AND.
_GRAMMAR = r"""
    ?all: any ("AND" any)*
    ?any: term ("OR" term)*
    ?term: "(" all ")"
        | "log_id(" TEXT ")" -> log_id
        | FIELD SIGN TEXT -> comparison
    FIELD: /logName|severity|textPayload|timestamp|receiveTimestamp|labels\.\w+/
    SIGN: /=~|[<>!]?=|[<>:]/
    TEXT: /"[^"]*"/
    %ignore " "
"""


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, start="all", parser="lalr")


def parse_log_filter(text: str) -> Predicate:
    try:
        if len(text) > _LONGEST_FILTER:
            raise ValueError("too long")
        if not text:
            return lambda _: True
        return _compile(_parser().parse(text))
    except (LarkError, ValueError, re.error):
        raise RpcError("INVALID_ARGUMENT", f"Unparseable filter: {text[:200]!r}") from None


def _compile(tree: Tree[Token]) -> Predicate:
    if tree.data in ("all", "any"):
        parts = [_compile(child) for child in tree.children if isinstance(child, Tree)]
        combine = all if tree.data == "all" else any
        return lambda fields: combine(part(fields) for part in parts)
    words = [str(token).strip('"') for token in tree.children]
    if tree.data == "log_id":
        words = ["logName", "=~", f"/logs/{re.escape(*words)}$"]
    field, sign, value = words
    test = _test(field, sign, value)
    return lambda fields: field not in fields or (fields[field] is not None and bool(test(fields[field])))


def _test(field: str, sign: str, value: str) -> Callable[[Any], object]:
    if sign == "=~":
        pattern = re.compile(value)
        return lambda found: pattern.search(str(found))
    if sign == ":":
        return lambda found: value.lower() in str(found).lower()
    if field not in _TIMES:
        return lambda found: COMPARISONS[sign](found, value)
    moment = Timestamp()
    moment.FromJsonString(value)
    return lambda found: COMPARISONS[sign](found, moment.ToNanoseconds())
