"""Divides what is left of each budget among its jobs, as a cap for each. `cap.py` then holds a job to its cap.

The caps add up to no more than the budget has left, so a budget is passed by no more than its jobs' caps would be.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from poolkeeper.api.conditions import Reason
from poolkeeper.jobs.pool import Billing, Pool
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.cap import assumed_seconds
from poolkeeper.planning.fair_share import Claim, divide
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.quotas import Quota, QuotaJob
from poolkeeper.planning.rates import PriceList

# Jobs get no caps while their budget has this many times what they are expected to need.
_AMPLE = 2.0


class JobNeed(NamedTuple):
    """What a job is expected to spend from now on."""

    # On the tasks that can't be taken back, on all its tasks at the dearest price, and on one round on one node.
    committed: float
    whole: float
    least: float


_NO_NEED = JobNeed(0.0, 0.0, 0.0)


class NeedCache:
    """Keeps the needs of queued jobs between divisions, since most of a long queue doesn't change."""

    def __init__(self) -> None:
        self._needs: dict[str, tuple[JobSnapshot, JobNeed]] = {}
        self._pools: object = None

    def needs_of(
        self, jobs: Sequence[tuple[QuotaJob, JobSnapshot]], pools: Sequence[Pool], pace: Pace, now: float
    ) -> list[JobNeed]:
        versions = [(pool.spec, pool.node) for pool in pools]
        known = self._needs if versions == self._pools else {}
        self._pools = versions
        self._needs = {}
        price_source = PriceList(pace, {})
        needs = []
        for job, snapshot in jobs:
            cached = known.get(snapshot.job.uid)
            if cached is None or cached[0] is not snapshot or snapshot.submitted:
                cached = (snapshot, _need_of(job, snapshot, price_source, pace, now))
            self._needs[snapshot.job.uid] = cached
            needs.append(cached[1])
        return needs


def divide_budgets(jobs: Sequence[QuotaJob], needs_of_jobs: Sequence[JobNeed]) -> None:
    """Set the cap of each job whose budget is scarce. `jobs` are in queue order."""
    by_quota: dict[Quota, dict[QuotaJob, JobNeed]] = {}
    for job, need in zip(jobs, needs_of_jobs, strict=True):
        for quota in job.quotas:
            if quota.money_left is not None:
                by_quota.setdefault(quota, {})[job] = need
    for quota, needs in by_quota.items():
        assert quota.money_left is not None
        if _AMPLE * sum(need.whole for need in needs.values()) < quota.money_left:
            continue
        for job, amount in _divide_money(max(0.0, quota.money_left), needs).items():
            cap = job.job.spent + amount
            if job.cap is None or cap < job.cap:
                job.cap = cap
                job.cap_cause = quota.budget_cause


def _need_of(job: QuotaJob, snapshot: JobSnapshot, price_source: PriceList, pace: Pace, now: float) -> JobNeed:
    """Tasks that wait for an upstream job count too, since they may be released before the next division."""
    progress = job.job
    seconds = assumed_seconds(snapshot, pace, now)
    committed = whole = least = 0.0
    for name, pool_state in progress.pool_states.items():
        pool = pool_state.pool
        if not (pool and pool.spec.prices and pool.node.cpu):
            continue
        rates = price_source.rates(pool, snapshot, seconds)
        per_node = rates.per_node
        overhead = rates.boot + rates.idle
        if snapshot.submitted:
            running = len(progress.running_in(name))
            is_in_waves = pool.traits.billing is Billing.OWN_NODES and not job.is_starved
            kept = len(progress.held_in(name)) if is_in_waves else running
            committed += kept * rates.task + math.ceil(running / per_node) * overhead
        rounds = math.ceil((snapshot.unfinished + len(progress.waiting)) / per_node)
        dearest_round = per_node * max(rates.task, rates.dedicated_task)
        whole = max(whole, rounds * dearest_round + min(rounds, pool.spec.node_limit) * overhead)
        least = max(least, per_node * rates.task + overhead)
    if progress.spec.max_cost is not None:
        whole = min(whole, progress.spec.max_cost - progress.spent)
    return JobNeed(committed, max(whole, committed), least) if least else _NO_NEED


def _divide_money(money: float, needs: dict[QuotaJob, JobNeed]) -> dict[QuotaJob, float]:
    """Tasks that can't be taken back come first. Owners get equal parts of the rest, each for its jobs in order."""
    committed = sum(need.committed for need in needs.values())
    if committed >= money:
        return {job: money * need.committed / committed if committed else 0.0 for job, need in needs.items()}
    amounts = {job: need.committed for job, need in needs.items()}
    rest = money - committed
    lacking = {job: need.whole - need.committed for job, need in needs.items() if job.wanted and not _never_fits(job)}
    # A job that can get no node keeps no money from one that can.
    for is_starved in (False, True):
        group = {job: amount for job, amount in lacking.items() if job.is_starved is is_starved}
        for job, given in _divide_among_owners(rest, group, needs).items():
            amounts[job] += given
            rest -= given
    # What nobody is expected to need is a margin for estimates that are too low.
    given_in_all = money - rest
    return {job: amount * money / given_in_all if given_in_all else 0.0 for job, amount in amounts.items()}


def _never_fits(job: QuotaJob) -> bool:
    return job.slots_cause is not None and job.slots_cause.reason is Reason.EXCEEDS_MAX_CORES


def _divide_among_owners(
    rest: float, lacking: dict[QuotaJob, float], needs: dict[QuotaJob, JobNeed]
) -> dict[QuotaJob, float]:
    amounts = {}
    by_owner: dict[int, float] = {}
    for job, amount in lacking.items():
        by_owner[job.job.standing.owner] = by_owner.get(job.job.standing.owner, 0.0) + amount
    parts = divide(rest, {owner: Claim(amount) for owner, amount in by_owner.items()})
    # Parts that are too small to pay for a node would all go unspent.
    is_divisible = rest >= len(by_owner) * max((needs[job].least for job in lacking), default=0.0)
    for job, amount in lacking.items():
        owner = job.job.standing.owner
        given = min(amount, rest, parts[owner] if is_divisible else math.inf)
        amounts[job] = given
        parts[owner] -= given
        rest -= given
    return amounts
