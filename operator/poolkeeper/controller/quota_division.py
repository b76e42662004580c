"""Describes a namespace's jobs and quotas to the code that divides the quotas, and hands each job its limits."""

from collections.abc import Mapping
from typing import NamedTuple

from poolkeeper.api.conditions import Cause
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.tracked_quota import TrackedQuota
from poolkeeper.controller.usage_meter import UsageMeter
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.job_limits import JobLimits
from poolkeeper.jobs.snapshot_builder import slots_wanted
from poolkeeper.planning import budgets, quotas
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.quotas import Quota, QuotaJob
from poolkeeper.planning.usage_record import QuotaSpend


class Division(NamedTuple):
    """What came of dividing a namespace's quotas."""

    # By the quota's name.
    booked_cores: dict[str, float]
    # The pools of the jobs whose limits have changed.
    changed_pools: set[str]


def divide(
    jobs: Mapping[Job, TrackedJob],
    tracked_quotas: Mapping[str, TrackedQuota],
    meter: UsageMeter,
    nodes_by_pool: Mapping[str, float],
    pace: Pace,
    now: float,
) -> Division:
    valid: dict[str, Quota] = {}
    # A quota that can't be applied holds its jobs.
    holds: dict[str, Cause] = {}
    for name, quota in tracked_quotas.items():
        if quota.error:
            holds[name] = quota.error
        elif meter.record:
            valid[name] = quota.to_divide(meter.record.accounts.quotas[name], now)
        elif quota.spec and quota.spec.budget:
            holds[name] = meter.problem
        else:
            valid[name] = quota.to_divide(QuotaSpend(), now)
    matched = [job for job, tracked in jobs.items() if tracked.quota_names]
    matched.sort(key=lambda job: min(pool_state.rank for pool_state in job.pool_states.values()))
    described = {job: _describe(job, jobs[job], valid, holds) for job in matched}
    quotas.divide_cores(list(described.values()), nodes_by_pool)
    with_budget = [(entry, job.whole_snapshot()) for job, entry in described.items() if job.has_budget]
    budgets.divide_budgets(with_budget, pace, now)
    division = Division(dict.fromkeys(tracked_quotas, 0.0), set())
    for job, entry in described.items():
        quota_names = jobs[job].quota_names
        limits = JobLimits(entry.slots, entry.max_running, entry.slots_cause, entry.cap, entry.cap_cause)
        if holds and (hold := next(filter(None, map(holds.get, quota_names)), None)):
            limits = job.limits._replace(slots=0, max_running=entry.held, slots_cause=hold)
        if limits != job.limits and job.set_limits(limits):
            division.changed_pools.update(job.pool_states)
        if entry.booked_cores:
            for name in division.booked_cores.keys() & quota_names:
                division.booked_cores[name] += entry.booked_cores
    return division


def _describe(job: Job, tracked: TrackedJob, valid: Mapping[str, Quota], holds: Mapping[str, Cause]) -> QuotaJob:
    pools = [
        pool_state.pool
        for name, pool_state in job.pool_states.items()
        if pool_state.pool and not pool_state.blocking_cause and name not in tracked.unusable_pools
    ]
    cores = job.task.base_request.cores
    held = _slots_held(job) if job.ledger.shares else 0
    booked_cores = held * cores
    if job.running:
        booked_cores += job.account.running_cores(job.running) - len(job.running) * cores
    is_held = not pools or (holds and not holds.keys().isdisjoint(tracked.quota_names))
    wanted = 0 if is_held else slots_wanted(job)
    quotas_of_job = [valid[name] for name in tracked.quota_names if name in valid]
    return QuotaJob(job, quotas_of_job, pools, cores, wanted, _slots_within_cap(job, wanted, held), held, booked_cores)


def _slots_held(job: Job) -> int:
    held = 0
    for name, pool_state in job.pool_states.items():
        tasks = len(job.held_in(name))
        held += tasks if pool_state.slots_taken is None else min(tasks, pool_state.slots_taken)
    return held


def _slots_within_cap(job: Job, wanted: int, held: int) -> int:
    """A job leaves to others the cores that it can't pay for. Before its first plan, that isn't known."""
    costs = [pool_state.task_cost for pool_state in job.pool_states.values() if pool_state.task_cost < float("inf")]
    if job.cap is None or not costs:
        return wanted
    return int(min(wanted, held + max(0, job.funds.tasks_at(min(costs)))))
