"""A namespace's usage: what each owner has used day by day, what each quota has spent, and each owner's recent use.

Jobs' ledgers are the one account, and this only adds up their growth. It stores how much of each active job it
includes, in the same write as the sums. So after a kill it goes on from there, whether the ledger is ahead or behind.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from pydantic import TypeAdapter

from poolkeeper.api import usage
from poolkeeper.api.usage import UsageSpec
from poolkeeper.jobs.cost import Used
from poolkeeper.planning.fair_share import RecentUse

_HOUR = 3600
# 31 days of this size fit in one object.
_MOST_BYTES_A_DAY = 32 * 1024
_DIGITS = 6


class RowKey(NamedTuple):
    """Tells one row of a day from the others."""

    owner: str
    pool: str
    run: str


Rows = dict[RowKey, Used]


class Reading(NamedTuple):
    """What a job, or a pool by itself, has used of one pool so far."""

    # The uid of the job or pool.
    uid: str
    pool: str
    owner: str
    total: Used
    # The part of `total` to take as counted, if the record doesn't know the job.
    counted: Used
    quotas: Iterable[str]
    # How many cores each booked core keeps from others, as when a task takes most of a node's memory.
    cores_blocked: float = 1.0
    # The job's label poolkeeper.dev/run.
    run: str = ""


@dataclass
class QuotaSpend:
    """What one quota's jobs have spent, in all and in each of the latest two months."""

    total: float = 0.0
    by_month: dict[str, float] = field(default_factory=dict)
    # The selector that these sums are for. Empty for all jobs.
    selector: str = ""


@dataclass
class StoredAccounts:
    """The stored form of `UsageSpec.accounts`."""

    # By uid and then by pool name: how much of that job's use the record includes.
    counted: dict[str, dict[str, Used]] = field(default_factory=dict)
    quotas: dict[str, QuotaSpend] = field(default_factory=dict)
    recent_use: dict[str, RecentUse] = field(default_factory=dict)


_ACCOUNTS = TypeAdapter(StoredAccounts)


def day_of(now: float) -> str:
    return datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%d")


def month_of(day: str) -> str:
    return day[:7]


def month_before(now: float) -> str:
    first_day = datetime.fromtimestamp(now, UTC).replace(day=1)
    return (first_day - timedelta(days=1)).strftime("%Y-%m")


def first_day_of_next_month(now: float) -> str:
    first_day = datetime.fromtimestamp(now, UTC).replace(day=1)
    return (first_day + timedelta(days=31)).strftime("%Y-%m-01")


class UsageRecord:
    """The part of a namespace's usage that still changes, which is stored in the BatchUsage `current`."""

    def __init__(self, stored: UsageSpec, all_days: Mapping[str, str]) -> None:
        """`all_days` has the packed rows of every day that is kept. Raises ValueError if anything is damaged."""
        self.serial = stored.serial
        self.accounts = (
            _ACCOUNTS.validate_python(usage.unpack(stored.accounts)) if stored.accounts else StoredAccounts()
        )
        self.days = {day: _unpack_rows(packed) for day, packed in stored.days.items()}
        self.has_changed = False
        # What a new quota starts from: the cost by owner and then by month.
        self._costs: dict[str, dict[str, float]] = {}
        for day, packed in all_days.items():
            for row in usage.unpack_rows(packed):
                self._add_cost(row.owner, month_of(day), row.cost)

    def _add_cost(self, owner: str, month: str, cost: float) -> None:
        by_month = self._costs.setdefault(owner, {})
        by_month[month] = by_month.get(month, 0.0) + cost

    def count(self, reading: Reading, now: float) -> Used:
        """Add what is new in the reading, and return that."""
        counted = self.accounts.counted.setdefault(reading.uid, {})
        if counted.get(reading.pool) == reading.total:
            return Used()
        growth = reading.total.minus(counted.get(reading.pool, reading.counted))
        counted[reading.pool] = reading.total
        self.has_changed = True
        if not any(growth):
            return growth
        day = day_of(now)
        month = month_of(day)
        rows = self.days.setdefault(day, {})
        key = RowKey(reading.owner, reading.pool, reading.run)
        rows[key] = rows.get(key, Used()).plus(growth)
        self._add_cost(reading.owner, month, growth.cost)
        for name in reading.quotas:
            if spend := self.accounts.quotas.get(name):
                spend.total += growth.cost
                spend.by_month[month] = spend.by_month.get(month, 0.0) + growth.cost
        if growth.core_seconds:
            recent = self.accounts.recent_use.get(reading.owner, RecentUse())
            self.accounts.recent_use[reading.owner] = recent.plus(growth.core_seconds * reading.cores_blocked, now)
        return growth

    def forget(self, uid: str) -> None:
        """Stop tracking a job whose ledger is saved and no longer grows, or a pool that has gone."""
        self.has_changed |= self.accounts.counted.pop(uid, None) is not None

    def set_quotas(self, selectors: Mapping[str, tuple[str | None, Callable[[str], bool]]]) -> None:
        """Keep the spend of just these quotas. Each has its selector, and a test for the owners that it wholly covers.

        A new quota, or one with another selector, starts with those owners' cost. An invalid selector is None, and
        changes nothing.
        """
        quotas = {}
        for name, (selector, covers) in selectors.items():
            spend = self.accounts.quotas.get(name)
            if spend is None or selector not in (None, spend.selector):
                spend = self._spend_of_owners(covers)
                spend.selector = selector or ""
            quotas[name] = spend
        self.has_changed |= quotas != self.accounts.quotas
        self.accounts.quotas = quotas

    def _spend_of_owners(self, covers: Callable[[str], bool]) -> QuotaSpend:
        spend = QuotaSpend()
        for owner in filter(covers, self._costs):
            for month, cost in self._costs[owner].items():
                spend.total += cost
                spend.by_month[month] = spend.by_month.get(month, 0.0) + cost
        return spend

    def ended_days(self, now: float) -> dict[str, str]:
        """The packed rows of the days before today, which belong in their months."""
        today = day_of(now)
        return {day: _pack_rows(rows) for day, rows in self.days.items() if day < today}

    def to_store(self, now: float) -> UsageSpec:
        """Drops what no longer matters, so that the record stays small."""
        accounts = self.accounts
        accounts.recent_use = {owner: use for owner, use in accounts.recent_use.items() if use.value(now) >= 1}
        oldest = month_before(now)
        for spend in accounts.quotas.values():
            spend.by_month = {month: cost for month, cost in spend.by_month.items() if month >= oldest}
        days = {day: _pack_rows(rows) for day, rows in self.days.items()}
        return UsageSpec(days=days, serial=self.serial, accounts=usage.pack(_ACCOUNTS.dump_python(accounts)))


def _unpack_rows(packed: str) -> Rows:
    rows = usage.unpack_rows(packed)
    return {
        RowKey(row.owner, row.pool, row.run): Used(
            row.core_hours * _HOUR, row.cost, row.saving, row.unpriced_hours * _HOUR
        )
        for row in rows
    }


def _pack_rows(rows: Rows) -> str:
    """If a day has too many rows, the smallest lose their run, then their pool, then their owner. No sum changes."""
    while len(packed := usage.pack([_stored_row(key, used) for key, used in rows.items()])) > _MOST_BYTES_A_DAY:
        by_size = sorted(rows, key=lambda key: (rows[key].cost, rows[key].core_seconds))
        with_run = [key for key in by_size if key.run not in ("", usage.OTHERS)]
        with_pool = [key for key in by_size if key.pool != usage.OTHERS]
        smallest = with_run or with_pool or by_size
        field_to_drop = "run" if with_run else "pool" if with_pool else "owner"
        to_merge = set(smallest[: len(smallest) // 2 + 1])
        merged: Rows = {}
        for key, used in rows.items():
            if key in to_merge:
                key = key._replace(**{field_to_drop: usage.OTHERS})
            merged[key] = merged.get(key, Used()).plus(used)
        rows = merged
    return packed


def _stored_row(key: RowKey, used: Used) -> list[str | float]:
    """The fields of a `UsageRow`."""
    figures = [used.core_seconds / _HOUR, used.cost, used.saving]
    if used.unpriced_seconds or key.run:
        figures.append(used.unpriced_seconds / _HOUR)
    # Adding 0.0 turns -0.0, which a charge that was taken back can leave, into 0.0.
    row: list[str | float] = [key.owner, key.pool, *(round(figure, _DIGITS) + 0.0 for figure in figures)]
    return [*row, key.run] if key.run else row
