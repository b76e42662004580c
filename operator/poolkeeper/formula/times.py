"""Time literals and the members of a timestamp."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from operator import attrgetter

from poolkeeper.formula.errors import Fault, did_you_mean
from poolkeeper.formula.values import Timestamp, wrong_type

MAX_FRACTION_DIGITS = 6

# The standard library's parsers take far more than these two formats, so the shape is checked first.
_W3C_DTF = re.compile(
    r"(?P<year>\d{4})(-(?P<month>\d\d)(-(?P<day>\d\d)"
    r"(?P<clock>T\d\d:\d\d(:\d\d(\.(?P<fraction>\d+))?)?(Z|[+-]\d\d:[0-5]\d))?)?)?",
    re.ASCII,
)
_RFC_1123 = re.compile(
    r"((Mon|Tue|Wed|Thu|Fri|Sat|Sun), )?\d\d? [A-Z][a-z]{2} \d{4} \d\d:\d\d(:\d\d)? (GMT|UTC?|Z|[ECMP][SD]T|[+-]\d{4})",
    re.ASCII,
)

_MEMBERS: dict[str, Callable[[datetime], int]] = {
    **{name: attrgetter(name) for name in ("year", "month", "day", "hour", "minute", "second")},
    "weekday": lambda moment: moment.isoweekday() % 7,
}


@lru_cache(maxsize=512)
def parse_time(text: str) -> Timestamp:
    try:
        moment = _read(text)
    except ValueError as error:
        raise Fault(f"Invalid time {text!r}: {error}") from None
    return Timestamp.from_datetime(moment if moment.tzinfo else moment.replace(tzinfo=UTC))


def _read(text: str) -> datetime:
    if parts := _W3C_DTF.fullmatch(text):
        if len(parts["fraction"] or "") > MAX_FRACTION_DIGITS:
            raise ValueError(f"the service reads at most {MAX_FRACTION_DIGITS} fractional digits")
        date = f"{parts['year']}-{parts['month'] or '01'}-{parts['day'] or '01'}"
        return datetime.fromisoformat(date + (parts["clock"] or ""))
    if _RFC_1123.fullmatch(text):
        return parsedate_to_datetime(text)
    raise ValueError("write it like 2026-01-05T10:00:00Z or Mon, 05 Jan 2026 10:00:00 GMT")


def member_reader(owner: type, name: str) -> Callable[[Timestamp], float]:
    if owner is not Timestamp:
        raise wrong_type(f"What stands before .{name}", Timestamp, owner)
    if name not in _MEMBERS:
        raise Fault(f"Unknown timestamp member: {name}{did_you_mean(name, _MEMBERS)}")
    return lambda timestamp: float(_MEMBERS[name](timestamp.utc))
