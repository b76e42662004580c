"""BatchQuota: cores, priority and budgets."""

import asyncio
from datetime import UTC, datetime

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.loop.test_cost import billing_rig
from tests.support.bills import HOUR, PRICES
from tests.support.rig import Rig, clouds, failing, on_virtual_time

OWNER = "poolkeeper.dev/owner"


def watch_cores(rig, seconds=600):
    """Returns a list that gets the cores in use whenever a try starts."""
    peaks = []

    def fate(run):
        cores = {ref.uid: body["spec"].get("resources", {}).get("cpu", 1) for ref, body in rig.cluster.objects.items()}
        peaks.append(sum(cores.get(other.job_uid, 0) for other in rig.tasks.running))
        return TryOutcome(seconds * (0.5 + run.index % 5 / 4))

    rig.tasks.fate = fate
    return peaks


@clouds
@on_virtual_time
async def test_max_cores_holds_over_all_pools_and_through_restarts(backend):
    async with Rig(backend) as rig:
        peaks = watch_cores(rig)
        quota = rig.quota(maxCores=10)
        for name in ("first", "second"):
            rig.pool(name, maxNodes=3)
        jobs = [
            rig.job("a", pool="first", count=30, owner="user-a"),
            rig.job("b", pool="second", count=6, resources={"cpu": 4}, owner="user-b"),
            rig.job("c", pools=["first", "second"], count=12, resources={"cpu": 2}),
        ]
        await rig.until(lambda: 8 <= rig.status(quota).get("cores", 0) <= 10)
        for _ in range(5):
            await asyncio.sleep(900)
            await rig.restart()
        for job in jobs:
            await rig.succeeded(job)
        assert 8 <= max(peaks) <= 10
        assert all(run.exit_code == 0 for run in rig.tasks.runs)
        await rig.until(lambda: rig.status(quota)["cores"] == 0, patience=120)


@on_virtual_time
async def test_a_held_job_names_its_quota_and_buys_no_node_and_other_jobs_are_left_alone():
    async with Rig("azure") as rig:
        rig.tasks.fate = lambda _: TryOutcome(HOUR)
        rig.quota("small", maxCores=4, selector={"matchLabels": {OWNER: "user-a"}})
        rig.pool(maxNodes=9)
        rig.job("first", owner="user-a", count=8)
        held = rig.job("held", owner="user-a", count=8)
        await rig.running(rig.job("other", owner="user-b", count=8), 8)
        assert "BatchQuota small allows 4 cores" in await rig.shows(held, "Admitted", "MaxCoresReached")
        assert len(rig.cloud.vms) == 3


@clouds
@on_virtual_time
async def test_a_lowered_limit_drains_and_kills_nothing(backend):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        quota = rig.quota(maxCores=100)
        rig.pool()
        job = rig.job(count=200, resources={"cpu": 2})
        waiting = rig.job("waiting", resources={"cpu": 4}, priority=-1)
        await rig.running(job, 4)
        rig.edit(quota, maxCores=2)
        await asyncio.sleep(1.3 * HOUR)
        assert len(rig.tasks.running) <= 1
        assert all(run.exit_code == 0 for run in rig.tasks.runs if run.ended)
        assert "completionTime" not in rig.status(waiting)
        assert rig.condition(waiting, "Admitted")["reason"] == "ExceedsMaxCores"
        rig.delete(quota)
        await rig.running(job, 4)


@on_virtual_time
async def test_a_task_that_can_never_fit_fails_at_once():
    async with Rig("azure") as rig:
        rig.quota(maxCores=3)
        rig.pool()
        job = rig.job(resources={"cpu": 4})
        assert "BatchQuota quota allows 3" in await rig.shows(job, "Failed", "ExceedsMaxCores", patience=10)
        rig.edit(job, rerun=1)
        await rig.ended(job, patience=10)
        rig.edit(job, rerun=2, resources={"cpu": 3})
        await rig.succeeded(job)


@on_virtual_time
async def test_a_priority_above_the_limit_counts_as_the_limit():
    async with Rig("azure") as rig:
        quota = rig.quota(maxPriority=0)
        rig.pool(maxNodes=1)
        first, pushy = rig.job("first", count=8), rig.job("pushy", count=4, priority=9)
        status = await rig.succeeded(pushy)
        assert [run.job_uid for run in rig.tasks.runs[:8]] == [first.uid] * 8
        assert [notice["reason"] for notice in status["notices"]] == ["PriorityLimited"]
        second, pushy = rig.job("second", count=40), rig.job("pushy-again", count=4, priority=9)
        await rig.running(second, 4)
        rig.delete(quota)
        await rig.succeeded(pushy, patience=300)


@pytest.mark.parametrize(
    ("spec", "holds_others"),
    [
        ({"selector": {"matchLabels": {"team": "a"}}, "budget": {"amount": -1}}, False),
        ({"selector": {"matchLabels": {"my team": "a"}}, "maxCores": 4}, True),
    ],
)
@on_virtual_time
async def test_an_invalid_quota_holds_its_jobs(spec, holds_others):
    async with Rig("azure") as rig:
        quota = rig.quota(**spec)
        rig.pool()
        job, other = rig.job(labels={"team": "a"}), rig.job("other")
        assert "BatchQuota quota is invalid" in await rig.shows(job, "Admitted", "InvalidQuota")
        await asyncio.sleep(900)
        assert {run.job_uid for run in rig.tasks.runs} == (set() if holds_others else {other.uid})
        assert rig.condition(quota, "Ready")["status"] == "False"
        rig.edit(quota, selector=None, budget=None)
        await rig.succeeded(job)


@pytest.mark.long
@clouds
@pytest.mark.parametrize("guess", [{}, {"expectedTaskDuration": "1m"}], ids=["no guess", "low guess"])
@on_virtual_time
async def test_a_budget_is_used_fairly_and_passed_by_one_try_a_slot_at_most(backend, guess):
    async with billing_rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(900)
        quota = rig.quota(budget={"amount": 40})
        for name in ("first", "second"):
            rig.pool(name, prices=PRICES)
        jobs = [
            rig.job("a", pool="first", count=999, owner="user-a", **guess),
            rig.job("b", pool="second", count=999, owner="user-b", **guess),
        ]
        await asyncio.sleep(HOUR)
        await rig.restart()
        for job in jobs:
            message = await rig.shows(job, "Admitted", "BudgetReached", patience=9 * HOUR)
            assert "BatchQuota quota" in message and "2027-02-01" in message
        await asyncio.sleep(2 * HOUR)
        assert 0.85 * 40 <= rig.cloud.bill <= 40 + 16 * 900 / HOUR
        assert rig.status(quota)["spent"] == pytest.approx(rig.cloud.bill, rel=0.05)
        assert min(rig.status(job)["usage"]["cost"] for job in jobs) > 14


@clouds
@on_virtual_time
async def test_deleting_jobs_and_changing_labels_gets_nobody_round_a_budget(backend):
    async with billing_rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        quota = rig.quota(budget={"amount": 10, "period": "Total"}, selector={"matchLabels": {"team": "a"}})
        pool = rig.pool(prices=PRICES)
        for number in range(8):
            job = rig.job(f"job-{number}", count=99, labels={"team": "a"})
            await asyncio.sleep(60)
            rig.set_metadata(job, labels={})
            await asyncio.sleep(600)
            await rig.restart()
            await asyncio.sleep(600)
            rig.delete(job)
            await rig.gone(job)
        assert 7 <= rig.cloud.bill <= 10 + 8 * 600 / HOUR
        assert rig.status(quota)["spent"] == pytest.approx(rig.cloud.bill, rel=0.08)
        rig.edit(pool, prices=None)
        await rig.shows(rig.job(labels={"team": "a"}), "Admitted", "PricesMissing")


@on_virtual_time
async def test_a_monthly_budget_starts_again_and_a_total_one_does_not():
    async with billing_rig("google") as rig:
        await rig.skip_to(datetime(2027, 1, 31, 21, tzinfo=UTC))
        rig.tasks.fate = lambda _: TryOutcome(600)
        monthly = rig.quota("monthly", budget={"amount": 6})
        total = rig.quota("total", budget={"amount": 9, "period": "Total"})
        rig.pool(prices=PRICES)
        job = rig.job(count=999, expectedTaskDuration="10m")
        assert "BatchQuota monthly" in await rig.shows(job, "Admitted", "BudgetReached", patience=2 * HOUR)
        await asyncio.sleep(600)
        january = rig.cloud.bill
        await asyncio.sleep(6 * HOUR)
        assert "BatchQuota total" in await rig.shows(job, "Admitted", "BudgetReached")
        assert 5 <= january <= 6.5 and 8 <= rig.cloud.bill <= 9.5
        figures = (rig.status(monthly)["previousPeriod"], rig.status(monthly)["spent"], rig.status(total)["spent"])
        assert figures == pytest.approx((january, rig.cloud.bill - january, rig.cloud.bill), rel=0.05)


@on_virtual_time
async def test_a_new_budget_counts_what_the_month_has_cost_so_far():
    async with billing_rig("google") as rig:
        rig.pool(prices=PRICES)
        cost = (await rig.succeeded(rig.job(count=8, owner="user-a")))["usage"]["cost"]
        quotas = [rig.quota(owner, selector={"matchLabels": {OWNER: owner}}) for owner in ("user-a", "user-b")]
        await asyncio.sleep(60)
        assert [rig.status(quota)["spent"] for quota in quotas] == pytest.approx([cost, 0], rel=0.01)


@on_virtual_time
async def test_a_budget_holds_its_jobs_while_the_spend_cannot_be_read():
    async with billing_rig("azure") as rig:
        rig.faults.append(failing(lambda name, _: name == "list_usage"))
        rig.quota(budget={"amount": 100})
        rig.pool(prices=PRICES)
        job = rig.job()
        await rig.shows(job, "Admitted", "UsageUnreadable")
        await asyncio.sleep(900)
        assert rig.cloud.bill == 0
        rig.faults.clear()
        await rig.succeeded(job)


@pytest.mark.parametrize("by", ["quota", "parallelism"])
@on_virtual_time
async def test_slots_that_come_free_one_by_one_do_not_get_a_google_vm_each(by):
    async with Rig("google") as rig:
        watch_cores(rig)
        rig.pool(maxNodes=20)
        if by == "quota":
            rig.quota(maxCores=17)
        rig.job(count=999, owner="user-a", **({"parallelism": 17} if by == "parallelism" else {}))
        await asyncio.sleep(4 * HOUR)
        assert rig.report.spot_seconds <= 6.5 * 4 * HOUR
        assert len(rig.tasks.successes) >= 0.7 * 17 * 4 * 6


@on_virtual_time
async def test_a_raised_parallelism_does_not_wait_for_a_google_wave_to_end():
    async with Rig("google") as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        rig.pool(maxNodes=9)
        job = rig.job(count=999, parallelism=1, expectedTaskDuration="10m")
        await rig.running(job, 1)
        rig.edit(job, parallelism=3)
        await asyncio.sleep(420)
        assert len(rig.tasks.running) == 3


@on_virtual_time
async def test_tasks_in_a_wave_keep_their_size_after_an_edit_and_a_restart():
    async with Rig("google") as rig:
        rig.tasks.fate = lambda _: TryOutcome(1200)
        quota = rig.quota(maxCores=8)
        rig.pool(maxNodes=9)
        job = rig.job(count=99, resources={"cpu": 4}, expectedTaskDuration="20m")
        await rig.running(job, 2)
        rig.edit(job, resources={"cpu": 0.25})
        await rig.restart()
        await asyncio.sleep(1800)
        assert (len(rig.tasks.running), rig.status(quota)["cores"]) == (2, 8)


@clouds
@pytest.mark.parametrize("limit", [{"maxCores": 4}, {"budget": {"amount": 20}}], ids=["cores", "budget"])
@on_virtual_time
async def test_a_job_that_gets_no_spot_keeps_nothing_from_a_job_that_could_run(backend, limit):
    async with billing_rig(backend, trace=Trace(300, (0,))) as rig:
        rig.quota(**limit)
        rig.pool("spot", prices=PRICES)
        rig.pool("dedicated", prices=PRICES, capacity="Dedicated")
        rig.job("stuck", pool="spot", count=999, expectedTaskDuration="10m")
        await asyncio.sleep(60)
        await rig.succeeded(rig.job(pool="dedicated", count=4, expectedTaskDuration="1m"), patience=HOUR)


@on_virtual_time
async def test_a_job_that_no_longer_fits_its_quota_keeps_none_of_the_budget():
    async with billing_rig("azure") as rig:
        quota = rig.quota(maxCores=4, budget={"amount": 20})
        rig.pool(prices=PRICES)
        await rig.running(rig.job("wide", count=999, resources={"cpu": 4}), 1)
        rig.edit(quota, maxCores=2)
        await rig.succeeded(rig.job(count=2), patience=HOUR)


@on_virtual_time
async def test_a_quota_whose_selector_is_corrected_counts_its_new_jobs_spend():
    async with billing_rig("google") as rig:
        rig.pool(prices=PRICES)
        quota = rig.quota(selector={"matchLabels": {OWNER: "User-A"}}, maxCores=8)
        cost = (await rig.succeeded(rig.job(count=8, owner="user-a")))["usage"]["cost"]
        assert "matches no" in await rig.shows(quota, "Ready", "Ready")
        for owner, spent in (("user-a", cost), ("user-b", 0)):
            rig.edit(quota, selector={"matchLabels": {OWNER: owner}})
            await asyncio.sleep(60)
            assert rig.status(quota)["spent"] == pytest.approx(spent, rel=0.01)


@clouds
@on_virtual_time
async def test_a_newcomer_gets_cores_of_a_full_quota_within_two_tasks_and_a_boot(backend):
    async with Rig(backend) as rig:
        watch_cores(rig)
        rig.quota(maxCores=16)
        rig.pool(maxNodes=20)
        rig.job("flood", owner="user-a", count=999)
        await asyncio.sleep(5000)
        job = rig.job(owner="user-b", resources={"cpu": 4})
        await rig.until(lambda: rig.status(job).get("running"), patience=2 * 600 + 120)


@on_virtual_time
async def test_a_job_at_its_budget_is_no_longer_at_risk_once_it_has_no_deadline():
    async with billing_rig("google") as rig:
        rig.tasks.fate = lambda _: TryOutcome(900)
        rig.quota(budget={"amount": 5})
        rig.pool(prices=PRICES)
        job = rig.job(count=999, finishWithin="100h")
        await asyncio.sleep(HOUR)
        assert rig.condition(job, "DeadlineAtRisk")["status"] == "True"
        rig.edit(job, finishWithin=None)
        await asyncio.sleep(60)
        assert rig.condition(job, "DeadlineAtRisk")["status"] == "False"
