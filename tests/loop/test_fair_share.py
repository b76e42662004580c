"""Owners share a pool, and namespaces share a cloud's quota."""

import asyncio
import os
import random
from collections import Counter
from datetime import datetime

import pytest

from poolkeeper.planning.pace import Pace
from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.random_lab import on_spot
from tests.support.rig import SLOW_POLLS, Rig, all_backends, clouds, on_virtual_time

HOUR = 3600
BOOT = 120
# docs/benchmarks.md has the figures for 16.
HOURS = int(os.environ.get("SHARE_HOURS", "6"))
PACE = Pace() if "SHARE_HOURS" in os.environ else SLOW_POLLS
# The cores and the mean seconds of three owners' tasks.
SHAPES = {"user-a": (1, 600), "user-b": (2, 1800), "user-c": (4, 1200)}


class Lab:
    """Submits jobs whose tasks take from half to one and a half times their mean, and adds up what they use."""

    def __init__(self, rig):
        self.rig, self.jobs = rig, {}
        rig.tasks.fate = self._fate

    def _fate(self, run):
        _, _, seconds = self.jobs[run.job_uid]
        return TryOutcome(seconds * random.Random(f"{run.job_uid} {run.index}").uniform(0.5, 1.5))

    def submit(self, party, cores, seconds, count=100_000, **fields):
        job = self.rig.job(f"job-{len(self.jobs)}", count=count, resources={"cpu": cores}, **fields)
        self.jobs[job.uid] = (party, cores, seconds)
        return job

    def core_hours(self):
        used = Counter()
        for run in self.rig.tasks.runs:
            party, cores, _ = self.jobs[run.job_uid]
            used[party] += cores * ((run.ended or self.rig.clock.now()) - run.began) / HOUR
        return used


def shares(used):
    return {party: hours / used.total() for party, hours in used.items()}


async def three_owners(backend, has_owners, hours, **fields):
    async with Rig(backend, pace=PACE) as rig:
        lab = Lab(rig)
        pools = fields.get("pools", ["pool"])
        for name in pools:
            rig.pool(name, maxNodes=12 // len(pools))
        for owner, shape in SHAPES.items():
            lab.submit(owner, *shape, owner=has_owners and owner, **fields)
        await asyncio.sleep(hours * HOUR / 2)
        await rig.restart()
        await asyncio.sleep(hours * HOUR / 2)
        return lab.core_hours()


@all_backends
@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("fields", "least_utilisation"), [({}, 0.97), ({"pools": ["first", "second"]}, 0.93)], ids=["one pool", "two pools"]
)
@on_virtual_time
async def test_three_owners_with_endless_work_get_equal_core_hours_and_waste_little(backend, fields, least_utilisation):
    """Jobs with several pools miss the aim of 0.97. See docs/benchmarks.md."""
    fair = await three_owners(backend, True, HOURS, **fields)
    oldest_first = await three_owners(backend, False, HOURS, **fields)
    print(f"\n{backend} {fields}: {shares(fair)}, utilisation {fair.total() / oldest_first.total():.3f}")
    assert shares(fair) == pytest.approx(dict.fromkeys(SHAPES, 1 / 3), rel=0.1)
    assert fair.total() >= least_utilisation * oldest_first.total()


async def three_namespaces(backend, weights, capacity):
    async with Rig(backend, pace=PACE) as rig:
        rig.cloud.vm_quota = 10
        lab = Lab(rig)
        for (namespace, weight), shape in zip(weights.items(), SHAPES.values(), strict=False):
            rig.create_secrets(namespace)
            rig.pool(namespace=namespace, maxNodes=12, capacity=capacity)
            if weight != 1:
                rig.quota(namespace=namespace, weight=weight)
            lab.submit(namespace, *shape, namespace=namespace, priority=int(namespace == "team-c"))
            await asyncio.sleep(600)
        # In a shorter run, the head start of the first namespace would show in the shares.
        await asyncio.sleep(16 * HOUR)
        return lab.core_hours()


@clouds
@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("capacity", ["Spot", "Dedicated"])
@on_virtual_time
async def test_namespaces_divide_a_cloud_quota_by_weight_whatever_their_priorities(backend, capacity):
    used = await three_namespaces(backend, {"team-a": 2, "team-b": 1, "team-c": 1}, capacity)
    alone = await three_namespaces(backend, {"team-a": 1}, capacity)
    print(f"\n{backend} {capacity}: {shares(used)}, utilisation {used.total() / alone.total():.3f}")
    assert shares(used) == pytest.approx({"team-a": 0.5, "team-b": 0.25, "team-c": 0.25}, rel=0.1)
    assert used.total() >= 0.97 * alone.total()


@clouds
@on_virtual_time
async def test_what_a_namespace_does_not_use_of_a_cloud_quota_goes_to_the_rest(backend):
    async with Rig(backend) as rig:
        rig.cloud.vm_quota = 6
        lab = Lab(rig)
        for namespace, fields in {"team-a": {}, "team-b": {"parallelism": 1}}.items():
            rig.create_secrets(namespace)
            rig.pool(namespace=namespace, maxNodes=6)
            lab.submit(namespace, 4, 1200, namespace=namespace, **fields)
            await asyncio.sleep(900)
        rig.quota(namespace="team-b", weight=5)
        await asyncio.sleep(HOUR)
        before = lab.core_hours()
        await asyncio.sleep(2 * HOUR)
        used = lab.core_hours() - before
        assert dict(used) == pytest.approx({"team-a": 5 * 4 * 2, "team-b": 4 * 2}, rel=0.25)


@all_backends
@pytest.mark.parametrize("cores", [1, 4])
@pytest.mark.parametrize("arrives_after", [700, 2400, 3000])
@on_virtual_time
async def test_a_small_job_beside_a_flood_starts_within_one_task_and_a_boot(backend, arrives_after, cores):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        rig.pool(maxNodes=4)
        rig.job("flood", owner="user-a", count=5000, expectedTaskDuration="10m")
        await asyncio.sleep(arrives_after)
        submitted = rig.clock.now()
        job = rig.job(owner="user-b", resources={"cpu": cores})
        await rig.succeeded(job)
        (run,) = (run for run in rig.tasks.runs if run.job_uid == job.uid)
        # A cloud acts every 30 s.
        assert run.began - submitted <= 600 + (BOOT + 60 if rig.is_cloud else 10)
        assert all(run.exit_code == 0 for run in rig.tasks.runs if run.ended)


@all_backends
@pytest.mark.long
@pytest.mark.parametrize("trick", ["many small jobs", "short deadline", "no owner"])
@on_virtual_time
async def test_no_trick_wins_more_than_one_owner_s_share(backend, trick):
    async with Rig(backend) as rig:
        lab = Lab(rig)
        rig.pool(maxNodes=4, **on_spot(backend, {"fallback": "ForDeadlines", "maxDedicatedNodes": 1}))
        if trick == "short deadline":
            lab.submit("other", 4, 900, owner="user-b", finishWithin="1m")
        else:
            for _ in range(30):
                lab.submit("other", 4, 900, count=4, owner=trick != "no owner" and "user-b")
        lab.submit("plain", 4, 900, owner="user-a")
        await asyncio.sleep(4 * HOUR)
        assert shares(lab.core_hours())["plain"] >= 0.42


@on_virtual_time
async def test_with_one_owner_jobs_start_oldest_first():
    async with Rig("azure") as rig:
        rig.pool(maxNodes=1)
        jobs = [rig.job(f"job-{number}", owner="user-a", count=8) for number in range(4)]
        await rig.succeeded(jobs[-1])
        assert [run.job_uid for run in rig.tasks.runs] == [job.uid for job in jobs for _ in range(8)]


@on_virtual_time
async def test_a_higher_priority_goes_before_a_fair_share():
    async with Rig("azure") as rig:
        lab = Lab(rig)
        rig.pool()
        lab.submit("urgent", 1, 600, owner="user-a", priority=1)
        await asyncio.sleep(HOUR)
        lab.submit("idle", 1, 600, owner="user-b")
        await asyncio.sleep(HOUR)
        assert lab.core_hours().keys() == {"urgent"}


@on_virtual_time
async def test_recent_use_outlasts_its_job_and_a_restart_and_then_fades():
    async def first_to_start(name):
        jobs = [rig.job(f"{name}-{owner}", owner=owner, resources={"cpu": 4}) for owner in ("user-a", "user-b")]
        statuses = [await rig.succeeded(job) for job in jobs]
        return min(zip(statuses, jobs, strict=True), key=lambda pair: pair[0]["startTime"])[1].name

    async with Rig("azure") as rig:
        rig.pool(maxNodes=1)
        heavy = rig.job("heavy", owner="user-a", count=200)
        await rig.succeeded(heavy)
        rig.delete(heavy)
        await rig.gone(heavy)
        await rig.restart()
        assert await first_to_start("soon") == "soon-user-b"
        await rig.stop()
        await asyncio.sleep(5 * 24 * HOUR)
        rig.start()
        assert await first_to_start("later") == "later-user-a"


@pytest.mark.long
@clouds
@on_virtual_time
async def test_a_deadline_is_planned_for_its_owner_s_share_of_the_pool(backend):
    """The job needs 2 hours on the whole pool, and 4 on half of it."""
    async with Rig(backend, trace=Trace(300, (0,))) as rig:
        rig.tasks.fate = lambda _: TryOutcome(900)
        rig.pool(maxNodes=4, spot={"fallback": "ForDeadlines", "maxDedicatedNodes": 4})
        shape = {"resources": {"cpu": 4}, "expectedTaskDuration": "15m"}
        rig.job("flood", owner="user-a", count=5000, **shape)
        job = rig.job(owner="user-b", count=32, finishWithin="8h", **shape)
        await asyncio.sleep(900)
        assert rig.condition(job, "DeadlineAtRisk").get("status") != "True"
        status = await rig.succeeded(job, patience=12 * HOUR)
        assert datetime.fromisoformat(status["completionTime"]) < datetime.fromisoformat(status["deadline"])


@pytest.mark.parametrize("newcomer_in", ["default", "other"], ids=["another owner", "another namespace"])
@on_virtual_time
async def test_a_low_guess_does_not_hold_google_vms_for_days(newcomer_in):
    async with Rig("google") as rig:
        rig.cloud.vm_quota = 2
        rig.tasks.fate = lambda _: TryOutcome(1200)
        for namespace in ("default", "other"):
            rig.create_secrets(namespace)
            rig.pool(namespace=namespace)
        rig.job("flood", owner="user-a", count=50_000, expectedTaskDuration="5s")
        await asyncio.sleep(600)
        job = rig.job(namespace=newcomer_in, owner="user-b")
        await rig.until(lambda: rig.status(job).get("running"), patience=1200 + BOOT + 60)
        await asyncio.sleep(4 * HOUR)
        assert all(run.exit_code == 0 for run in rig.tasks.runs if run.ended)


@pytest.mark.parametrize("arrives_after", [500, 2 * HOUR])
@on_virtual_time
async def test_a_newcomer_to_a_shared_google_pool_starts_soon_while_spot_is_short(arrives_after):
    async with Rig("google", trace=Trace(300, (2,))) as rig:
        rig.tasks.fate = lambda _: TryOutcome(900)
        rig.pool(maxNodes=8)
        await rig.succeeded(rig.job("earlier", owner="user-b"))
        rig.job("flood", owner="user-a", count=3000, expectedTaskDuration="5s")
        await asyncio.sleep(arrives_after)
        job = rig.job(owner="user-b")
        await rig.until(
            lambda: rig.status(job).get("running"), patience=HOUR + 2 * BOOT if arrives_after > HOUR else 900
        )


@on_virtual_time
async def test_a_low_guess_does_not_commit_a_whole_budget_to_one_owner_s_waves():
    async with Rig("google") as rig:
        rig.tasks.fate = lambda _: TryOutcome(900)
        rig.pool(maxNodes=8, prices={"spot": 4, "dedicated": 4})
        rig.quota(budget={"amount": 60, "period": "Total"})
        rig.job("flood", owner="user-a", count=3000, expectedTaskDuration="5s")
        await asyncio.sleep(500)
        await rig.succeeded(rig.job(owner="user-b", expectedTaskDuration="15m"), patience=HOUR)


@pytest.mark.long
@on_virtual_time
async def test_jobs_of_one_small_task_are_charged_the_google_vm_that_each_takes():
    async with Rig("google") as rig:
        lab = Lab(rig)
        rig.pool(maxNodes=4)
        for _ in range(40):
            lab.submit("small", 1, 1200, count=1, owner="user-b")
        lab.submit("large", 4, 1200, owner="user-a")
        await asyncio.sleep(4 * HOUR)
        used = lab.core_hours()
        assert 4 * used["small"] == pytest.approx(used["large"], rel=0.25)
