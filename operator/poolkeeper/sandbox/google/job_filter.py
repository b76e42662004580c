"""The part of the ListJobs filter language that is known to work."""

import operator
from collections.abc import Callable
from functools import cache

from google.protobuf.timestamp_pb2 import Timestamp
from lark import Lark, LarkError, Token, Tree

from poolkeeper.sandbox.google.wire import JobState, Message, RpcError

Predicate = Callable[[Message], bool]
COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# In Google's filters OR binds tighter than AND.
GRAMMAR = r"""
    ?all: any ("AND" any)*
    ?any: term ("OR" term)*
    ?term: "(" all ")"
        | "labels." VALUE EQUALITY VALUE -> label
        | "status.state"i EQUALITY VALUE -> state
        | CREATE_TIME ORDERING VALUE -> created
    EQUALITY: "=" | "!="
    ORDERING: /[<>]=?/
    VALUE: /"[^"]*"|[\w-]+/
    %ignore " "
"""


@cache
def _parser(takes_camel_case: bool) -> Lark:
    spellings = '"create_time" | "createTime"' if takes_camel_case else '"create_time"'
    return Lark(f"{GRAMMAR}CREATE_TIME: {spellings}", start="all", parser="lalr")


def parse_job_filter(text: str, takes_camel_case: bool) -> Predicate:
    try:
        if not text:
            return lambda _: True
        return _compile(_parser(takes_camel_case).parse(text))
    except (LarkError, KeyError, ValueError):
        raise RpcError("INVALID_ARGUMENT", f"invalid list filter {text[:200]!r}") from None


def _compile(tree: Tree[Token]) -> Predicate:
    if tree.data in ("all", "any"):
        parts = [_compile(child) for child in tree.children if isinstance(child, Tree)]
        combine = all if tree.data == "all" else any
        return lambda job: combine(part(job) for part in parts)
    *key, sign, value = (str(token).strip('"') for token in tree.children)
    compare = COMPARISONS[sign]
    if tree.data == "label":
        return lambda job: bool(compare(job.labels.get(key[0]), value))
    if tree.data == "state":
        state = JobState[value]
        return lambda job: bool(compare(job.status.state, state))
    moment = Timestamp()
    moment.FromJsonString(value)
    return lambda job: bool(compare(job.create_time.ToNanoseconds(), moment.ToNanoseconds()))
