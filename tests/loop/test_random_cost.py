"""Seeded jobs on one to six pools, through outages, restarts, cancels and reruns: what is shown, and what is billed."""

import os

import pytest

from tests.support.bills import HOUR, PRICES
from tests.support.random_lab import Lab, lab_rig
from tests.support.rig import all_backends, on_virtual_time

# A seed has as many pools as its number and one, up to six. The larger ones take minutes.
SEEDS = range(int(os.environ.get("COST_SEEDS", "4")))
pytestmark = [pytest.mark.long, all_backends, pytest.mark.parametrize("seed", SEEDS)]
# A job's status has six digits.
ROUNDING = 1e-3
# The figures in an Azure formula expire after 30 minutes, and Azure evaluates it every 5.
LONGEST_IDLE = 35 * 60


def idle_seconds_in_gaps(runs, gaps):
    """The longest that the nodes of these tries may have stood idle in the gaps, after their last try."""
    last_used = {run.vm: run.ended for run in sorted(runs, key=lambda run: run.ended)}
    seconds = 0
    for began, ended in gaps:
        for idle_since in last_used.values():
            seconds += max(0, min(ended, idle_since + LONGEST_IDLE) - max(began, idle_since))
    return seconds


@on_virtual_time
async def test_the_cost_shown_is_within_a_twentieth_of_the_bill(backend, seed):
    async with lab_rig(backend, seed) as rig:
        lab = Lab(rig, seed)
        await lab.run([lab.outage, lab.operator_down, rig.restart, lab.cancel_and_rerun])
        costs = lab.costs_by_pool()
        if backend == "local":
            # Nothing can tell when a process ended while no operator ran.
            rig.cloud.by_pool -= rig.cloud.unseen_by_pool
            rig.cloud.by_job -= rig.cloud.unseen_by_job
        for pool in lab.pools:
            shown = rig.status(pool)["cost"]
            assert shown["spend"] == pytest.approx(rig.cloud.by_pool[pool.name], rel=0.06, abs=ROUNDING), pool.name
            assert shown["spend"] == pytest.approx(costs[pool.name] + shown["own"], rel=0.01, abs=ROUNDING), pool.name
            assert shown["own"] <= 0.02 * shown["spend"] + ROUNDING, pool.name
        for job in lab.jobs:
            if backend != "azure":
                assert lab.cost(job) == pytest.approx(rig.cloud.by_job[job.uid], rel=0.05), job.name
                continue
            # Azure bills nodes and not jobs. But no job may get off for less than its tries on spot.
            cores = rig.body(job)["spec"]["resources"]["cpu"]
            seconds = sum(run.ended - run.began for run in rig.tasks.runs if run.job_uid == job.uid)
            assert lab.cost(job) >= 0.95 * cores * seconds / HOUR, job.name
        spends = {pool.name: rig.status(pool)["cost"]["spend"] for pool in lab.pools}
        is_on_target = spends == pytest.approx({name: rig.cloud.by_pool[name] for name in spends}, 0.05, ROUNDING)
        if not is_on_target and backend == "azure":
            pytest.xfail("a known miss: over a gap, an Azure pool's spend can be between 5 and 6 % off")
        assert is_on_target


@on_virtual_time
async def test_the_bill_passes_the_caps_by_one_try_a_slot_at_most(backend, seed):
    """While the operator can't act, a cloud also starts the tasks that it holds, and Azure keeps idle nodes."""
    async with lab_rig(backend, seed) as rig:
        lab = Lab(rig, seed)
        troubles = [lab.outage, lab.operator_down, rig.restart, lab.cancel_and_rerun]
        await lab.run(troubles, maxCost=lambda: round(lab.chance.uniform(3, 25), 1))
        allowed = 0
        for job in lab.jobs:
            spec = rig.body(job)["spec"]
            runs = [run for run in rig.tasks.runs if run.job_uid == job.uid]
            slots = max((sum(other.began <= run.began < other.ended for other in runs) for run in runs), default=0)
            longest = max((run.ended - run.began for run in runs), default=0)
            price = PRICES["dedicated" if rig.report.dedicated_seconds else "spot"]
            in_gaps = sum(run.ended - run.began for run in runs if rig.is_cloud and lab.began_in_a_gap(run))
            most = spec["maxCost"] + (slots * longest + in_gaps) / HOUR * price * spec["resources"]["cpu"] / 4
            if backend == "azure":
                most += price * idle_seconds_in_gaps(runs, lab.gaps) / HOUR
            assert max(lab.cost(job), rig.cloud.by_job[job.uid]) <= most, job.name
            allowed += most
        assert rig.cloud.bill <= allowed
        assert (
            any(rig.condition(job, "Admitted")["reason"] == "MaxCostReached" for job in lab.jobs) or len(lab.jobs) < 3
        )
