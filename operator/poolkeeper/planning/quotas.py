"""Divides the cores of a namespace's BatchQuotas among the jobs that they match. `budgets.py` divides their money.

A job gets a number of slots that it may fill in any of its pools. Those numbers never add up to more than a quota
allows, so pools that act at the same time can't pass it together.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.jobs.job_progress import JobProgress
from poolkeeper.jobs.pool import Billing, Pool
from poolkeeper.planning.packing import Packing

_ROUNDING = 1e-6


@dataclass(slots=True, eq=False)
class Quota:
    """A valid BatchQuota, as far as dividing it needs."""

    name: str
    max_cores: float | None
    # What its budget has left, and what a job that waits for that budget says. None without a budget.
    money_left: float | None = None
    budget_cause: Cause | None = None


@dataclass(slots=True, eq=False)
class QuotaJob:
    """One unfinished job that some quota matches, and what the division gives it."""

    job: JobProgress
    quotas: Sequence[Quota]
    # The pools that could start its tasks now.
    pools: Sequence[Pool]
    # The cores of one task.
    cores: float
    # The slots that the job could use, and how many of those it can pay for.
    wanted: int
    affordable: int
    # The slots and the cores that it holds.
    held: int
    booked_cores: float
    # None of its pools can get a node just now.
    is_starved: bool
    # The results. See `JobLimits`.
    slots: float = math.inf
    slots_cause: Cause | None = None
    cap: float | None = None
    cap_cause: Cause | None = None


def why_never_fits(quota_name: str, max_cores: float, cores: float) -> Cause | None:
    if cores <= max_cores + _ROUNDING:
        return None
    what = f"a task needs {cores:g} cores, and BatchQuota {quota_name} allows {max_cores:g} at once"
    advice = "lower the job's resources.cpu, or have maxCores raised" if max_cores else "have maxCores raised"
    return Cause(Reason.EXCEEDS_MAX_CORES, f"{what}; {advice}")


def divide_cores(jobs: Sequence[QuotaJob], nodes_by_pool: Mapping[str, float]) -> None:
    """Set each job's slots. `jobs` are in queue order, and `nodes_by_pool` has the nodes that each pool can get."""
    limits = _limits_that_bind(jobs)
    limited = [(job, quotas) for job in jobs if (quotas := [quota for quota in job.quotas if quota in limits])]
    targets = _targets(limited, dict(limits), dict(nodes_by_pool))
    free = dict(limits)
    for job, quotas in limited:
        for quota in quotas:
            free[quota] -= job.booked_cores
    causes = {quota: _why_full(quota) for quota in limits}
    for (job, quotas), target in zip(limited, targets, strict=True):
        tightest = min(quotas, key=free.__getitem__)
        if not (target or job.held) and job.cores <= min(map(limits.__getitem__, quotas)):
            # Most jobs of a long queue end here.
            job.slots = 0
            job.slots_cause = causes[tightest] if job.affordable else None
            continue
        job.slots = min(target, job.held + _tasks_in(free[tightest], job.cores))
        if job.held < job.slots < target:
            job.slots -= (job.slots - job.held) % _slots_at_a_time(job)
        smallest = min(quotas, key=limits.__getitem__)
        job.slots_cause = why_never_fits(smallest.name, limits[smallest], job.cores)
        if job.slots < job.affordable:
            job.slots_cause = job.slots_cause or causes[tightest]
        if target > job.held:
            # What the job still lacks is kept from later jobs, so that small tasks can't starve a large one.
            for quota in quotas:
                free[quota] -= (target - job.held) * job.cores


def _limits_that_bind(jobs: Sequence[QuotaJob]) -> dict[Quota, float]:
    """The `maxCores` that the jobs could pass. A limit counts as such even while tasks wait for upstream jobs."""
    most_cores: dict[Quota, float] = {}
    for job in jobs:
        cores = job.booked_cores + job.cores * (
            len(job.job.ready) + len(job.job.waiting) + job.job.submitted - job.held
        )
        for quota in job.quotas:
            most_cores[quota] = most_cores.get(quota, 0.0) + cores
    return {
        quota: quota.max_cores
        for quota, cores in most_cores.items()
        if quota.max_cores is not None and cores > quota.max_cores + _ROUNDING
    }


def _targets(
    limited: Sequence[tuple[QuotaJob, Sequence[Quota]]], cores_left: dict[Quota, float], nodes_left: dict[str, float]
) -> list[int]:
    """The slots that each job would have if no task were running.

    The first round gives a job only what its pools have room for, so that a full pool doesn't keep cores from another.
    """
    targets = [0] * len(limited)
    for minds_room in (True, False):
        for position, (job, quotas) in enumerate(limited):
            if cores_left[quotas[0]] < _ROUNDING:
                continue
            slots = min(
                job.affordable - targets[position], _tasks_in(min(map(cores_left.__getitem__, quotas)), job.cores)
            )
            if slots < 1:
                continue
            if minds_room:
                slots = _take_room(job, slots, nodes_left)
            targets[position] += slots
            for quota in quotas:
                cores_left[quota] -= slots * job.cores
    return targets


def _take_room(job: QuotaJob, slots: int, nodes_left: dict[str, float]) -> int:
    taken = 0
    for pool in job.pools:
        per_node = Packing(pool.node).per_node(job.job.task.base_request)
        here = min(slots - taken, math.floor(nodes_left.get(pool.name, 0.0) * per_node + _ROUNDING))
        if here > 0:
            nodes_left[pool.name] -= here / per_node
            taken += here
    return taken


def _slots_at_a_time(job: QuotaJob) -> int:
    """Where each job has its own VMs, a job waits for a VM's worth of the cores that come free."""
    if job.pools and all(pool.traits.billing is Billing.OWN_NODES for pool in job.pools):
        return min(Packing(pool.node).per_node(job.job.task.base_request) for pool in job.pools)
    return 1


def _tasks_in(cores: float, task_cores: float) -> int:
    return max(0, math.floor(cores / task_cores + _ROUNDING))


def _why_full(quota: Quota) -> Cause:
    what = f"BatchQuota {quota.name} allows {quota.max_cores:g} cores at once, and other jobs have them or come first"
    return Cause(Reason.MAX_CORES_REACHED, f"{what}; this job goes on as their tasks end")
