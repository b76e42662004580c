"""The series behind the alerts for states in which nothing moves."""

from poolkeeper import metrics
from tests.support.rig import Rig, busy_rig, failing, on_virtual_time


def series(rig, gauge):
    rig.manager.export_metrics()
    (family,) = gauge.collect()
    return {tuple(sample.labels.values())[1:]: sample.value for sample in family.samples}


@on_virtual_time
async def test_waiting_jobs_are_counted_by_reason_even_without_a_pool():
    async with Rig("google") as rig:
        jobs = [rig.job(name) for name in ("one", "two")]
        await rig.shows(rig.job("held", suspend=True), "Admitted", "Suspended")
        await rig.ended(rig.job("never-admitted", cancel=True))
        assert series(rig, metrics.JOBS_WAITING) == {("pool", "PoolNotFound"): 2, ("pool", "Suspended"): 1}
        rig.pool()
        for job in jobs:
            await rig.succeeded(job)
        assert series(rig, metrics.JOBS_WAITING) == {("pool", "Suspended"): 1}


@on_virtual_time
async def test_an_unready_pool_and_blocked_cleanups_show_until_they_are_mended():
    async with busy_rig("google") as (rig, pool, job):
        assert not series(rig, metrics.NOT_READY)
        rig.faults.append(failing(lambda *_: True, cloud_only=True))
        await rig.shows(pool, "Ready", "CloudUnavailable")
        assert series(rig, metrics.NOT_READY) == {("pool", "CloudUnavailable"): 1}
        for ref in (job, pool):
            rig.delete(ref)
            await rig.shows(ref, "CleanupBlocked", "CloudUnavailable")
        assert series(rig, metrics.CLEANUP_BLOCKED) == {("pool", "ArrayJob"): 1, ("pool", "ElasticPool"): 1}
        rig.faults.clear()
        await rig.gone(job, pool)
        assert not series(rig, metrics.CLEANUP_BLOCKED) and not series(rig, metrics.NOT_READY)
