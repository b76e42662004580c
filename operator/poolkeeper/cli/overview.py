"""Builds the tables of `poolkeeper list`, with a row for each job or pool."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from poolkeeper.api.units import format_duration
from poolkeeper.cli import job_report
from poolkeeper.cli.text import owner_cell
from poolkeeper.client import JobView

# LEFT and COST may be empty, so scripts count the columns before them from the left, and the rest from the right.
# OWNER, which may hold spaces, stands where it shifts neither count.
_JOB_HEADER = ("NAME", "POOL", "PHASE", "DONE", "RUNNING", "FAILED", "OWNER", "LEFT", "COST", "AGE", "REASON")


class Overview(NamedTuple):
    """A list of jobs or pools, as a table for people and as objects for --json."""

    header: Sequence[str]
    rows: list[list[str]]
    # One object for each row.
    objects: list[dict[str, Any]]


def of_jobs(jobs: Sequence[JobView], now: float) -> Overview:
    found = Overview(_JOB_HEADER, [], [])
    for job in sorted(jobs, key=lambda job: job.body["metadata"]["creationTimestamp"]):
        status = job.status
        fields = job_report.as_json(job)
        left = job_report.seconds_left(job, now)
        cost = status.usage.cost if status.usage else None
        more_than = ">" if status.usage and status.usage.cost_is_partial else ""
        age = max(0, round(now - datetime.fromisoformat(fields["created"]).timestamp()))
        found.objects.append(fields | {"secondsLeft": None if left is None else round(left), "cost": cost})
        found.rows.append(
            [
                job.name,
                ",".join(job.pool_names),
                status.phase,
                f"{status.succeeded}/{status.total}",
                str(status.running),
                str(status.failed),
                owner_cell(job.owner),
                "" if left is None else format_duration(round(left)),
                "" if cost is None else more_than + job_report.format_cost(cost),
                format_duration(age),
                _reason(job),
            ]
        )
    return found


def _reason(job: JobView) -> str:
    others = [condition.reason for condition in job.status.conditions if condition.type != "Stale"]
    reasons = [reason for reason in others[:1] if reason not in ("Admitted", "AllTasksSucceeded")]
    if job.condition("Stale"):
        reasons.append("Stale")
    return ",".join(reasons)


def of_pools(pools: Sequence[dict[str, Any]]) -> Overview:
    found = Overview(("NAME", "BACKEND", "READY", "NODES", "SUPPLY", "DEMAND", "QUEUED", "SPEND", "REASON"), [], [])
    for pool in pools:
        name = pool["metadata"]["name"]
        status = pool.get("status", {})
        max_nodes = pool["spec"].get("maxNodes", 1)
        conditions = status.get("conditions", [])
        ready = next((condition["status"] for condition in conditions if condition["type"] == "Ready"), "")
        # Ready is normally true, and every other condition is normally false.
        reasons = [
            condition["reason"]
            for condition in conditions
            if (condition["status"] == "True") != (condition["type"] == "Ready")
        ]
        reasons += [notice["reason"] for notice in status.get("notices", []) if notice["reason"] == "PricesUnavailable"]
        usable = sum(counts.get("usable", 0) for counts in status.get("nodes", {}).values())
        found.objects.append({"name": name, "maxNodes": max_nodes, **status})
        found.rows.append(
            [
                name,
                status.get("backend", ""),
                ready,
                f"{usable}/{max_nodes}",
                *(f"{status.get(field, 0):g}" for field in ("supply", "demand", "queuedCores")),
                job_report.format_cost(status["cost"]["spend"]) if "cost" in status else "",
                ",".join(dict.fromkeys(reasons)),
            ]
        )
    return found
