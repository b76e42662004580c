"""Warns of values in a job's or a pool's spec that are valid, but seldom what was meant."""

from collections.abc import Iterator

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.job import JobSpec
from poolkeeper.api.pool import PoolSpec
from poolkeeper.jobs.mistakes import size_in_bytes
from poolkeeper.jobs.sheets import format_by_name


def of_job(spec: JobSpec) -> Iterator[Cause]:
    source = spec.items_from
    if not source or source.format != "Lines":
        return
    key = source.config_map_key_ref.key
    if by_name := format_by_name(key):
        advice = f"for columns, create the job with itemsFrom.format: {by_name}"
        yield Cause(Reason.TABLE_READ_AS_LINES, f"{key} is read as Lines, so its header runs as a task too; {advice}")


def of_pool(spec: PoolSpec) -> Iterator[Cause]:
    if cause := size_in_bytes("node.memory", spec.node.memory if spec.node else None):
        yield cause
