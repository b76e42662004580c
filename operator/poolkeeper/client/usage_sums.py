"""Sums the rows of BatchUsages by owner, pool, run or month. No I/O."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, date, datetime
from typing import NamedTuple

from poolkeeper.api import names, usage
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.controller.cluster import Body

_KEYS = ("owner", "pool", "run", "month")
_KNOWN_FORMAT = usage.UsageSpec.model_fields["format"].default
_DAY = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


class UsageSum(NamedTuple):
    """What one group of jobs has used. A key that was not chosen is None, and so is the owner of jobs without one."""

    core_hours: float
    cost: float
    # How much more the same would have cost on dedicated nodes.
    saving: float
    namespace: str | None = None
    owner: str | None = None
    pool: str | None = None
    # Such as 2027-01.
    month: str | None = None
    # The node hours that `cost` leaves out, since a cloud pool had no prices.
    unpriced_hours: float = 0.0
    # The jobs' label poolkeeper.dev/run. None for jobs without it.
    run: str | None = None


class UsageReport(NamedTuple):
    """The answer of `Client.usage`."""

    # The fields of `UsageSum` that tell the rows apart, and by which they are sorted.
    keys: tuple[str, ...]
    rows: list[UsageSum]
    # Says which namespaces the rows cover, if all were asked for and the user may not read all.
    gap: str | None = None


def as_first_day(since: str | date) -> date:
    if isinstance(since, datetime):
        return since.astimezone(UTC).date() if since.tzinfo else since.date()
    if isinstance(since, date):
        return since
    for day in (str(since), f"{since}-01"):
        if _DAY.fullmatch(day):
            with contextlib.suppress(ValueError):
                return date.fromisoformat(day)
    raise Problem(Reason.INVALID_SPEC, f"{since!r} is not a day such as 2027-01-15, or a month such as 2027-01")


def as_keys(by: str | Iterable[str]) -> tuple[str, ...]:
    """Each key once, in the order given. A string may hold several, with commas between them."""
    texts = [by] if isinstance(by, str) else by
    keys = [key.strip() for text in texts for key in str(text).split(",")]
    for key in keys:
        if key not in _KEYS:
            hint = "; --all-namespaces gives each namespace its own rows" if key == "namespace" else ""
            raise Problem(Reason.INVALID_SPEC, f"usage is summed by owner, pool, run or month, not by {key!r}{hint}")
    return tuple(dict.fromkeys(keys))


def sum_usage(
    bodies: Mapping[str, Sequence[Body]], keys: Sequence[str], first_day: date, only_run: str | None = None
) -> list[UsageSum]:
    """`bodies` holds the BatchUsages of each namespace. Raises `Problem` rather than leave anything out."""
    by_owner = "owner" in keys
    by_pool = "pool" in keys
    by_run = "run" in keys
    sums: defaultdict[tuple[str, str, str, str, str], list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0, 0.0])
    for namespace, its_bodies in bodies.items():
        namespace_key = namespace if "namespace" in keys else ""
        for day, rows in _days(namespace, its_bodies, first_day):
            month_key = day[:7] if "month" in keys else ""
            for owner, pool, core_hours, cost, saving, unpriced_hours, run in rows:
                if only_run is not None and run != only_run:
                    _refuse_merged_runs(day, run)
                    continue
                amounts = sums[
                    namespace_key, owner if by_owner else "", pool if by_pool else "", month_key, run if by_run else ""
                ]
                amounts[0] += core_hours
                amounts[1] += cost
                amounts[2] += saving
                amounts[3] += unpriced_hours
    found = [_as_sum(group, amounts) for group, amounts in sums.items()]
    return sorted(found, key=lambda row: [getattr(row, key) or "" for key in keys])


def _refuse_merged_runs(day: str, run: str) -> None:
    if run == usage.OTHERS:
        what = f"{day} had too many runs to keep apart, so one run's sum could be too low"
        raise Problem(Reason.INVALID_SPEC, f"{what}; ask for usage since a later day, or by run to see what is kept")


def _as_sum(group: Sequence[str], amounts: Sequence[float]) -> UsageSum:
    # Twelve digits are enough, and drop the error of adding floats.
    core_hours, cost, saving, unpriced_hours = (float(f"{amount:.12g}") for amount in amounts)
    namespace, owner, pool, month, run = (key or None for key in group)
    return UsageSum(core_hours, cost, saving, namespace, owner, pool, month, unpriced_hours, run)


def _days(namespace: str, bodies: Sequence[Body], first_day: date) -> Iterator[tuple[str, list[usage.UsageRow]]]:
    for body in bodies:
        _require_known_format(namespace, body)
    for day, text in usage.packed_days(bodies).items():
        try:
            if _as_stored_day(day) < first_day:
                continue
            rows = _checked_rows(text)
        except (ValueError, TypeError, OverflowError):
            raise _damaged(namespace, bodies, day) from None
        yield day, rows


def _require_known_format(namespace: str, body: Body) -> None:
    stated = body["spec"].get("format", _KNOWN_FORMAT)
    if stated != _KNOWN_FORMAT:
        what = f"{names.USAGE_KIND} {body['metadata']['name']} in namespace {namespace} has format {stated}"
        advice = "upgrade poolkeeper on this machine to the operator's version"
        raise Problem(Reason.STATUS_UNREADABLE, f"{what}, and this release reads format {_KNOWN_FORMAT}; {advice}")


def _as_stored_day(day: str) -> date:
    # Python also parses 20270115, whose first seven characters are no month.
    if not _DAY.fullmatch(day):
        raise ValueError(day)
    return date.fromisoformat(day)


def _checked_rows(text: str) -> list[usage.UsageRow]:
    rows = usage.unpack_rows(text)
    for owner, pool, core_hours, cost, saving, unpriced_hours, run in rows:
        total = core_hours + cost + saving + unpriced_hours
        if not (isinstance(owner, str) and isinstance(pool, str) and isinstance(run, str) and math.isfinite(total)):
            raise ValueError("a row has the wrong types")
    return rows


def _damaged(namespace: str, bodies: Sequence[Body], day: str) -> Problem:
    holders = [body["metadata"]["name"] for body in bodies if day in body["spec"].get("days", {})]
    name = usage.CURRENT if usage.CURRENT in holders else holders[0]
    what = f"day {day!r} of {names.USAGE_KIND} {name} in namespace {namespace} is damaged, so the sums would be too low"
    advice = "have an admin restore the day from a backup or remove it, or ask only for usage since a later day"
    return Problem(Reason.STATUS_UNREADABLE, f"{what}; {advice}")
