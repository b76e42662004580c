"""Sums up a job's time, memory and cost, and says when another request would be better."""

import math

from poolkeeper.api.job_status import UsageSummary
from poolkeeper.api.units import format_bytes
from poolkeeper.jobs.ledger import Usage

_MIB = 2**20
_HEADROOM = 1.25
# Tasks differ, so this many must have been measured before a smaller request is advised.
_ENOUGH_MEASURED = 5
# A request below this saves nothing.
_LEAST_REQUEST = 256 * _MIB


def summarise(usage: Usage, booked: int, tasks: int) -> UsageSummary:
    return UsageSummary(
        median_seconds=_median(usage),
        longest_seconds=round(usage.longest, 3) if usage.seconds else None,
        peak_memory=usage.peak_memory or None,
        booked_memory=booked or None,
        cost=rounded_cost(sum(usage.spend.values())) if usage.spend else None,
        cost_is_partial=any(part.unpriced_seconds for part in usage.parts.values()) or None,
        advice=_advice(usage, booked, tasks),
    )


def rounded_cost(cost: float) -> float:
    return float(f"{max(0.0, without_float_error(cost)):.6g}")


def without_float_error(amount: float) -> float:
    """Charges that were taken back leave a sum such as -1e-17, which must be shown as 0."""
    # Adding 0.0 turns -0.0 into 0.0.
    return round(amount, 12) + 0.0


def _median(usage: Usage) -> float | None:
    left = sum(usage.seconds.values()) / 2
    for seconds, count in sorted(usage.seconds.items()):
        if (left := left - count) <= 0:
            return min(seconds, round(usage.longest, 3))
    return None


def _advice(usage: Usage, booked: int, tasks: int) -> str | None:
    peak = usage.peak_memory
    killed_with = usage.killed_with
    if killed_with and booked <= killed_with:
        more = _rounded_request(max(2 * killed_with, peak * _HEADROOM))
        return f"a try was killed with {format_bytes(killed_with)} booked; ask for memory: {format_bytes(more)}"
    better = _rounded_request(peak * _HEADROOM)
    used = f"a try used {format_size(peak)}"
    if peak > (booked or _LEAST_REQUEST):
        return f"{used}, which is more than it booked; ask for memory: {format_bytes(better)}"
    if killed_with is None and usage.measured >= min(tasks, _ENOUGH_MEASURED) and 0 < 2 * better <= booked:
        return f"no try used more than {format_size(peak)}; memory: {format_bytes(better)} would fit more on a node"
    return None


def _rounded_request(size: float) -> int:
    step = 1024 * _MIB if size > 1024 * _MIB else _LEAST_REQUEST
    return math.ceil(size / step) * step


def format_size(size: int) -> str:
    """Formats a measured size, which is seldom a round number."""
    if size >= 2**30:
        return f"{size / 2**30:.1f}Gi"
    return f"{max(1, round(size / _MIB))}Mi"
