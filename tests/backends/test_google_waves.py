import base64
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from google.cloud import batch_v1
from hypothesis import given
from hypothesis import strategies as st
from pyroaring import BitMap

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.google import launcher, provider_state, waves
from poolkeeper.backends.google.budget import Budget, held_nodes, packing_of
from poolkeeper.backends.google.job_waves import JobWaves
from poolkeeper.backends.google.order import WaveRequest
from poolkeeper.backends.google.pool_quota import PoolQuota
from poolkeeper.backends.google.quota import ProjectQuota
from poolkeeper.backends.google.sdk import job_body
from poolkeeper.jobs import migrations
from poolkeeper.jobs.snapshot import Assignment
from poolkeeper.planning.autoscaling import Scaler
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.run_times import TaskDuration
from tests.support.builders import end, make_job, make_pool, report

POOL = make_pool("google", maxNodes=3)
PACKING = packing_of(POOL)
TWO_VMS_A_WAVE = SimpleNamespace(allowed=lambda *_: 2, reserve=lambda *_: None, is_shared=False)


def waves_of(job):
    loaded = JobWaves(job.snapshot(POOL))
    loaded.load(loaded.snapshot.provider_state, POOL.node, 0)
    return loaded


def wave_of(job, nodes=3, rounds=10**6):
    return waves.next_wave(
        waves_of(job), PACKING, waves.WaveLimits(nodes, provider_state.VmClass.SPOT, rounds, 100_000), 0
    )


def definition_size(job, wave):
    return len(batch_v1.Job.serialize(job_body.build(WaveRequest(POOL, PACKING, job.ref, job.task, wave))))


def test_a_wave_is_bounded_by_duration_and_by_googles_limits():
    assert len(wave_of(make_job(1000), rounds=None).indexes) == 12
    assert len(wave_of(make_job(1000), rounds=3).indexes) == 36
    wave = wave_of(make_job(250_000, cpu="100m"), nodes=9000)
    assert (len(wave.indexes), wave.parallelism, wave.nodes) == (100_000, 5000, 250)


def test_a_first_wave_reserves_quota_for_its_own_request_and_not_a_retrys():
    def reserved(**fields):
        # With twice the memory, fewer tasks would share a VM, and its disk would be smaller.
        job = make_job(4, resources={"memory": POOL.node.memory // 4, "disk": "50Gi"}, **fields)
        quota = PoolQuota(POOL, Pace())
        quota.join(ProjectQuota())
        quota.reserve(job.snapshot(POOL), wave_of(job))
        [usage] = quota.region.usages
        return usage.reserved["SSD_TOTAL_GB"]

    assert reserved(retries=1, retryMemoryFactor=2) == reserved() >= 4 * 50


def test_a_wave_takes_no_vm_that_would_not_make_it_shorter():
    wave = wave_of(make_job(16))
    assert (wave.nodes, wave.parallelism) == (2, 8)


def test_large_items_are_split_to_fit_a_job_definition():
    for item in ("\U0001f9ec" * 4096, "'" * 4096, "x" * 300):
        job = make_job(items=[item] * 2000, image="alpine")
        wave = wave_of(job)
        assert 0 < len(wave.indexes) < 2000
        assert definition_size(job, wave) < 1_000_000


def test_scattered_retries_fit_one_argument_and_map_back():
    job = make_job(1_000_000)
    job.assign(POOL, Assignment(job.ref, BitMap(range(0, 1_000_000, 2))))
    indexes = wave_of(job).indexes
    script = launcher.script(job.task, indexes)
    assert len(script) < 128 * 1024 and launcher.indexes_in(script) == indexes
    for position in (0, 1, len(indexes) - 1):
        shell = ["/bin/sh", "-c", script + "echo $TASK_INDEX"]
        assert int(subprocess.check_output(shell, env={"BATCH_TASK_INDEX": str(position)})) == indexes[position]


job_fields = st.fixed_dictionaries(
    {"count": st.integers(1, 60), "cpu": st.sampled_from([1, 3, 4]), "retries": st.integers(0, 2)},
    optional={"parallelism": st.integers(1, 9), "expectedTaskDuration": st.sampled_from(["1s", "2h"])},
)


@given(st.lists(job_fields, min_size=1, max_size=5), st.integers())
def test_waves_stay_in_the_budget_and_every_job_ends(specs, seed):
    chance, jobs = random.Random(seed), [make_job(**fields) for fields in specs]
    scaler, budget, now = Scaler(POOL.status, Pace()), Budget(POOL, Pace(), TWO_VMS_A_WAVE), 0
    while live := [job for job in jobs if not job.over]:
        now += 1
        plans = list(map(waves_of, live))
        target = scaler.decide(POOL, budget.describe(plans, now), [plan.snapshot for plan in plans], now)
        budget.plan(plans, target, now)
        for job, plan in zip(live, plans, strict=True):
            for wave in plan.planned:
                assert not wave.indexes & (job.ledger.succeeded | job.ledger.failed)
                assert {plan.snapshot.attempt(index) for index in wave.indexes} == {wave.attempt}
                assert wave.parallelism <= wave.nodes * PACKING.per_node(job.task.base_request)
            if assignment := plan.assignment():
                job.assign(POOL, assignment)
        opened = {job: waves_of(job) for job in live}
        assert 0 < sum(held_nodes(list(opened.values())).values()) <= 3
        assert all(each.slots_in_use <= each.snapshot.max_running for each in opened.values())
        job, state = chance.choice([(job, state) for job in live for state in opened[job].states.values()])
        ended = state.wave.unreported[: chance.randint(1, 30)]
        for index in ended:
            end(job, index, int(chance.random() < 0.2))
        opened[job].mark_reported(state, ended)
        opened[job].close(state)
        report(job, *opened[job].take_task_events())
    assert all(len(job.ledger.succeeded) + len(job.ledger.failed) == job.ledger.total for job in jobs)


def test_the_waves_of_ledger_format_1_are_read_whole_and_written_back_the_same():
    sample = base64.b64decode((Path(__file__).parent.parent / "stored/ledger-1.txt").read_text())
    [share] = migrations.decode(sample, POOL.uid, 0).shares.values()
    stored = share.note | {"failed_starts": 2, "silences": {"by_count": {"2": share.note["waves"][0]["indexes"]}}}
    read = provider_state.decode(stored)
    [wave] = read.waves
    assert (wave.number, list(wave.unreported), wave.seen, wave.cancelled) == (4, [3, 4, 5], True, True)
    assert (read.failed_starts, read.silences.get(4), provider_state.encode(read)) == (2, 2, stored)


@pytest.mark.parametrize(
    ("stored", "advice"),
    [
        ({"version": 2, "waves": []}, "later release"),
        ({"version": 1, "waves": [{"number": 0}]}, "damaged"),
        ({"version": 1, "silences": {"by_count": {"1": "AAAA"}}}, "damaged"),
        ({"version": 1, "silences": {"by_count": {"1": 7}}}, "damaged"),
    ],
)
def test_provider_state_that_is_too_new_or_damaged_is_refused(stored, advice):
    with pytest.raises(Problem, match=advice) as raised:
        provider_state.decode(stored)
    assert raised.value.cause.reason is Reason.LEDGER_UNREADABLE


def test_the_backend_loads_no_sdk_until_it_connects():
    script = "import sys, poolkeeper.backends.google.provider; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not [name for name in loaded if name.startswith(("google.cloud.", "google.protobuf", "grpc"))]


def test_a_time_that_is_a_whole_number_of_tasks_holds_them_all():
    means = [hundredths / 100 for hundredths in range(1, 100)]
    assert {TaskDuration(mean, mean).rounds_in(220 * mean / 4) for mean in means} == {55}


def test_a_wave_of_an_earlier_release_is_given_the_terms_of_its_job_once():
    job = make_job(4, memory="1Gi", taskTimeout="10m")
    wave = replace(wave_of(job), terms=None)
    job.assign(POOL, Assignment(job.ref, wave.indexes, provider_state.encode(provider_state.StoredWaves([wave]))))
    report(job, *waves_of(job).take_task_events())
    job.edit(make_job(4, memory="2Gi").spec)
    [state] = waves_of(job).states.values()
    assert (state.terms.request.memory, state.terms.timeout) == (2**30, 600)
