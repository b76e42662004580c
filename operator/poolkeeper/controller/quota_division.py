"""Describes a namespace's jobs and quotas to the code that divides the quotas, and hands each job its limits."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from poolkeeper.api.conditions import Cause
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.tracked_quota import TrackedQuota
from poolkeeper.controller.usage_meter import UsageMeter
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.job_limits import JobLimits
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import Rank
from poolkeeper.jobs.snapshot_builder import slots_wanted
from poolkeeper.planning import budgets, quotas
from poolkeeper.planning.budgets import NeedCache
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.quotas import Quota, QuotaJob
from poolkeeper.planning.usage_record import QuotaSpend


class QuotaDivider:
    """Divides one namespace's quotas among its jobs."""

    def __init__(self, tracked_quotas: Mapping[str, TrackedQuota], meter: UsageMeter, pace: Pace) -> None:
        """`tracked_quotas` is live."""
        self._tracked_quotas = tracked_quotas
        self._meter = meter
        self._pace = pace
        self._needs = NeedCache()
        # By the quota's name, as of the last division.
        self.jobs_matched: Counter[str] = Counter()
        self.running_cores: defaultdict[str, float] = defaultdict(float)

    def divide(
        self, jobs: Mapping[Job, TrackedJob], pools: Sequence[Pool], nodes_by_pool: Mapping[str, float], now: float
    ) -> set[str]:
        """Returns the names of the pools of the jobs whose limits have changed."""
        valid, holds = self._read_quotas(now)
        matched = sorted((job for job, tracked in jobs.items() if tracked.quota_names), key=_best_rank)
        described = {job: _describe(job, jobs[job], valid, holds, nodes_by_pool) for job in matched}
        quotas.divide_cores(list(described.values()), nodes_by_pool)
        with_budget = [(entry, job.whole_snapshot()) for job, entry in described.items() if job.has_budget]
        needs = self._needs.needs_of(with_budget, pools, self._pace, now)
        budgets.divide_budgets([entry for entry, _ in with_budget], needs)
        self.jobs_matched = Counter()
        self.running_cores = defaultdict(float)
        changed_pools: set[str] = set()
        for job, entry in described.items():
            quota_names = jobs[job].quota_names
            limits = JobLimits(entry.slots, entry.slots, entry.slots_cause, entry.cap, entry.cap_cause)
            if holds and (hold := next(filter(None, map(holds.get, quota_names)), None)):
                limits = job.limits._replace(slots=0, max_running=entry.held, slots_cause=hold)
            if limits != job.limits and job.set_limits(limits):
                changed_pools.update(job.pool_states)
            self.jobs_matched.update(quota_names)
            if job.running:
                for name in quota_names:
                    self.running_cores[name] += job.account.running_cores(job.running)
        return changed_pools

    def _read_quotas(self, now: float) -> tuple[dict[str, Quota], dict[str, Cause]]:
        """Returns by name the quotas that can be applied, and why each of the others holds its jobs."""
        record = self._meter.record
        valid: dict[str, Quota] = {}
        holds: dict[str, Cause] = {}
        for name, quota in self._tracked_quotas.items():
            if quota.error:
                holds[name] = quota.error
            elif record:
                valid[name] = quota.to_divide(record.accounts.quotas[name], now)
            elif quota.spec and quota.spec.budget:
                holds[name] = self._meter.problem
            else:
                valid[name] = quota.to_divide(QuotaSpend(), now)
        return valid, holds


def _best_rank(job: Job) -> Rank:
    return min([pool_state.rank for pool_state in job.pool_states.values()])


def _describe(
    job: Job,
    tracked: TrackedJob,
    valid: Mapping[str, Quota],
    holds: Mapping[str, Cause],
    nodes_by_pool: Mapping[str, float],
) -> QuotaJob:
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
    if held:
        booked_cores = max(booked_cores, sum(pool_state.cores_taken for pool_state in job.pool_states.values()))
    is_starved = not any(nodes_by_pool.get(pool.name) for pool in pools)
    is_held = not pools or (holds and not holds.keys().isdisjoint(tracked.quota_names))
    wanted = 0 if is_held else slots_wanted(job)
    affordable = wanted if job.cap is None else _slots_within_cap(job, wanted, held)
    quotas_of_job = [valid[name] for name in tracked.quota_names if name in valid]
    return QuotaJob(job, quotas_of_job, pools, cores, wanted, affordable, held, booked_cores, is_starved)


def _slots_held(job: Job) -> int:
    held = 0
    for name, pool_state in job.pool_states.items():
        tasks = len(job.held_in(name))
        held += tasks if pool_state.slots_taken is None else min(tasks, pool_state.slots_taken)
    return held


def _slots_within_cap(job: Job, wanted: int, held: int) -> int:
    """A job leaves to others the cores that it can't pay for. Before its first plan, that isn't known."""
    task_cost = min(pool_state.task_cost for pool_state in job.pool_states.values())
    if math.isinf(task_cost):
        return wanted
    return int(min(wanted, held + max(0, job.funds.tasks_at(task_cost))))
