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
    async with lab_rig(backend, seed) as rig:
        lab = Lab(rig, seed)
        await lab.run([rig.restart, lab.cancel_and_rerun], maxCost=lambda: round(lab.chance.uniform(3, 25), 1))
        allowed = 0
        for job in lab.jobs:
            spec = rig.body(job)["spec"]
            runs = [run for run in rig.tasks.runs if run.job_uid == job.uid]
            slots = max((sum(other.began <= run.began < other.ended for other in runs) for run in runs), default=0)
            longest = max((run.ended - run.began for run in runs), default=0)
            price = PRICES["dedicated" if rig.report.dedicated_seconds else "spot"]
            most = spec["maxCost"] + slots * longest / HOUR * price * spec["resources"]["cpu"] / 4
            assert max(lab.cost(job), rig.cloud.by_job[job.uid]) <= most, job.name
            allowed += most
        assert rig.cloud.bill <= allowed
        assert (
            any(rig.condition(job, "Admitted")["reason"] == "MaxCostReached" for job in lab.jobs) or len(lab.jobs) < 3
        )
