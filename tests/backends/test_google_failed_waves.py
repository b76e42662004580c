"""How the Google backend meets shortages, waves that don't start and VMs that go silent."""

from dataclasses import replace

import pytest

from poolkeeper.api.conditions import ConditionType, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.backends.google.job_waves import JobWaves
from poolkeeper.backends.google.provider_state import VmClass
from poolkeeper.backends.google.shortages import Shortages
from poolkeeper.backends.google.states import Shortage
from poolkeeper.jobs import migrations
from tests.backends.google_bench import PATIENT, google_fixture, open_pool_fixture  # noqa: F401
from tests.support.builders import make_job
from tests.support.cluster import pool_spec


@pytest.fixture(autouse=True)
def pretended_tasks(google):
    google.behaviour.run_commands = False


def widths(google):
    return [wave.group.parallelism for wave in google.jobs.values()]


def cancelled(google):
    return [wave.id for wave in google.jobs.values() if wave.state.name.startswith("CANCEL")]


@pytest.mark.parametrize("spot", [{}, {"fallback": "WhenShort", "fallbackAfter": "0s", "maxDedicatedNodes": 10}])
async def test_a_stock_out_spares_the_vms_that_are_booting(open_pool, google, spot):
    google.behaviour.spot_capacity, google.behaviour.boot_seconds = 8, 1e9
    driven, job = open_pool(maxNodes=10, spot=spot), make_job(10, cpu=4)
    await driven.until(lambda: ConditionType.CAPACITY_SHORT in driven.backend.conditions, job)
    await driven.step(job)
    google.behaviour.boot_seconds = 0
    await driven.finish(job)
    assert (widths(google), cancelled(google), job.ledger.verdict) == ([10], [], None)


async def test_a_wave_that_gets_no_vm_gives_way_to_a_small_one(open_pool, google):
    google.behaviour.spot_capacity, google.behaviour.lap_seconds = 0, 1e9
    driven = open_pool(maxNodes=10, pace=replace(PATIENT, boot=0.2))
    await driven.until(lambda: 1 in widths(google), make_job(10, cpu=4))
    assert widths(google)[0] == 10 and cancelled(google)


@pytest.mark.parametrize("check", ["Queued", "CreatingVms"])
async def test_an_unreadable_project_quota_does_not_idle_the_pool(open_pool, google, check):
    behaviour = google.behaviour
    behaviour.quotas["CPUS_ALL_REGIONS"], behaviour.hidden_quotas = 16, {"CPUS_ALL_REGIONS"}
    behaviour.quota_check, behaviour.boot_seconds = check, 1e9
    driven, job = open_pool(maxNodes=10, google={"maxWaveTasks": 10}), make_job(20, cpu=4)
    await driven.until(lambda: ConditionType.QUOTA_BLOCKED in driven.backend.conditions, job)
    behaviour.boot_seconds = 0
    await driven.finish(job)
    assert (widths(google)[0], max(widths(google)[1:]), job.ledger.verdict) == (10, 4, None)


async def test_a_quota_event_leaves_room_for_the_vms_of_other_waves(open_pool, google):
    behaviour = google.behaviour
    behaviour.quotas["N2_CPUS"], behaviour.compute_readable, behaviour.boot_seconds = 16, False, 1e9
    driven, jobs = open_pool(maxNodes=10), [make_job(4, cpu=4), make_job(4, cpu=4)]
    await driven.until(lambda: cancelled(google), *jobs)
    behaviour.boot_seconds = 0
    await driven.finish(*jobs)
    assert widths(google) == [4, 4, 4]


async def test_a_wave_that_was_read_just_before_it_left_the_queue_counts_as_having_quota(open_pool, google):
    google.behaviour.queue_seconds = 1e9
    driven, jobs = open_pool(maxNodes=10), [make_job(4, cpu=4), make_job(4, cpu=4)]
    await driven.until(lambda: len(google.jobs) == 2, *jobs)
    read = [JobWaves(job.snapshot(driven.pool)) for job in jobs]
    for job in read:
        job.load(job.snapshot.provider_state, driven.pool.node, now=0)
        job.states[0].queued = True
    read[1].states[0].shortage = Shortage(0, "usage: 16, wanted: 16", "N2_CPUS", limit=16, fits=0)
    shortages = Shortages(PATIENT)
    shortages.update(read, now=0)
    assert shortages.ceilings[VmClass.SPOT].nodes == 4


async def test_pools_of_two_regions_share_the_projects_quota(open_pool, google):
    google.behaviour.quotas["CPUS_ALL_REGIONS"], google.behaviour.other_usage = 30, {"CPUS_ALL_REGIONS": 4}
    google.behaviour.queue_seconds = 1e9
    west, east = open_pool("west", maxNodes=10), open_pool("east", maxNodes=10, google={"region": "us-east1"})
    first, second = make_job(5, cpu=4), make_job(5, cpu=4)
    await west.step(first)
    await east.step(second)
    assert (widths(google), "CPUS_ALL_REGIONS" in second.pool_states["pool"].backend_wait.message) == ([5, 1], True)


async def test_jobs_are_listed_with_googles_spelling(open_pool, google):
    google.behaviour.filter_takes_camel_case = False
    await open_pool(maxNodes=20).finish(*(make_job() for _ in range(20)))
    assert google.calls["ListJobs"]


@pytest.mark.parametrize("recovers", [True, False])
async def test_a_wave_that_fails_to_start_goes_again_once_others_have_run(open_pool, google, recovers):
    driven, job = open_pool(maxNodes=1), make_job(3, cpu=4, expectedTaskDuration="2h")
    await driven.step(job)
    google.behaviour.reject_jobs = "the image is not ready"
    await driven.until(lambda: driven.events, job)
    assert "the image is not ready" in driven.events[0].message
    if recovers:
        google.behaviour.reject_jobs = None
    await driven.finish(job)
    if recovers:
        assert (len(job.ledger.succeeded), job.ledger.recent_failures) == (3, [])
    else:
        assert (job.ledger.verdict.reason, len(google.jobs)) == (Reason.CLOUD_REJECTED, 4)


async def test_waves_that_google_refuses_do_not_end_a_running_one(open_pool, google, tmp_path):
    google.behaviour.run_commands = True
    job = make_job(2, cpu=4, command=["sh", "-c", f"until [ -e {tmp_path}/go ]; do sleep 0.05; done"])
    driven = open_pool(maxNodes=1)
    await driven.until(lambda: job.running, job)
    usual = driven.pool.spec
    driven.pool.spec = PoolSpec.model_validate(pool_spec("google", google={"extraJobFields": {"priority": 100}}))
    for _ in range(6):
        await driven.step(job)
    assert (google.calls["CreateJob"], job.ledger.verdict) == (4, None)
    driven.pool.spec = usual
    (tmp_path / "go").touch()
    await driven.finish(job)
    assert (list(job.ledger.succeeded), cancelled(google)) == ([0, 1], [])


async def test_a_task_that_keeps_silencing_its_vm_fails_and_its_neighbour_does_not(open_pool, google):
    google.behaviour.task_seconds = 600
    driven = open_pool(maxNodes=1)
    job = make_job(2, memory="1Gi", retries=1, retryMemoryFactor=2, expectedTaskDuration="2h")
    for tries in range(1, 5):
        await driven.until(lambda tries=tries: len(google.jobs) == tries and 0 in job.running, job)
        assert google.break_vm(50002)
        assert migrations.decode(migrations.encode(job.ledger), "", 0).shares == job.ledger.shares
    google.behaviour.task_seconds = 0
    await driven.finish(job)
    assert (list(job.ledger.failed), list(job.ledger.succeeded), widths(google)) == ([0], [1], [2, 2, 1, 1, 1])
    assert [(each.attempt, each.exit_code) for each in job.ledger.recent_failures] == [(1, 50002), (2, 50002)]
    assert "memory" in job.ledger.recent_failures[0].message
    assert list(google.jobs.values())[3].group.task_spec.compute_resource.memory_mib == 2048


async def test_a_vm_that_goes_silent_before_the_task_runs_is_never_its_fault(open_pool, google):
    google.behaviour.assigned_seconds = 1e9
    driven, job = open_pool(), make_job()
    for _ in range(4):
        await driven.until(lambda: google.break_vm(50002), job)
    google.behaviour.assigned_seconds = 0
    await driven.finish(job)
    assert (job.ledger.verdict, job.ledger.preemptions) == (None, 4)
