"""What a Batch job must show before its tasks count, through the real SDK."""

from dataclasses import replace

import pytest

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.backends.google import names
from poolkeeper.backends.google.sdk import job_body
from poolkeeper.backends.history import RunId
from poolkeeper.jobs import migrations
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.launcher import marker_path
from tests.backends.google_bench import google_fixture, open_pool_fixture  # noqa: F401
from tests.support.builders import make_job


def restored(job, backup, **changes):
    ledger = replace(migrations.decode(backup, "", 0), **changes)
    copy = Job(job.ref.namespace, job.ref.name, job.spec, ledger)
    copy.set_inputs(job.task.inputs)
    return copy


def sizes(google):
    return [wave.group.task_count for wave in google.jobs.values()]


@pytest.fixture(autouse=True)
def pretended_tasks(google):
    google.behaviour.run_commands = False


@pytest.fixture
def as_released(monkeypatch):
    """Waves go without the label that an earlier release didn't set."""
    build = job_body.build

    def build_unlabelled(order):
        job = build(order)
        del job.labels[names.DIGEST_KEY]
        return job

    monkeypatch.setattr(job_body, "build", build_unlabelled)


@pytest.mark.parametrize("replay", ["Original", "Current", "AlreadyExists"])
async def test_a_batch_job_with_the_waves_id_and_other_tasks_does_not_count(open_pool, google, replay):
    google.behaviour.replayed_request = replay
    job = make_job(7)
    backup = migrations.encode(job.ledger)
    await open_pool(google={"maxWaveTasks": 3}).until(lambda: google.jobs, job)
    lost, job, driven = sizes(google), restored(job, backup), open_pool()
    await driven.finish(job)
    assert len(job.ledger.succeeded) == sum(sizes(google)[len(lost) :]) == 7
    assert set(driven.suspected) == {job.ref}


@pytest.mark.parametrize("count", [3, 201], ids=["variables", "script"])
async def test_a_wave_without_the_label_is_known_by_its_definition(open_pool, google, as_released, count):
    job, fields = make_job(count, cpu="100m"), {"maxNodes": 20}
    await open_pool(**fields).until(lambda: google.jobs, job)
    upgraded = open_pool(**fields)
    await upgraded.finish(job)
    assert (len(job.ledger.succeeded), sizes(google), upgraded.suspected) == (count, [count], [])


async def test_the_same_tasks_of_a_lost_run_with_the_same_number_do_not_count(open_pool, google, as_released):
    first = make_job(3)
    backup = migrations.encode(first.ledger)
    await open_pool().finish(restored(first, backup, rerun=1, run_began=1000))
    job, driven = restored(first, backup, rerun=1, run_began=2000), open_pool()
    await driven.finish(job)
    history = await driven.backend.check_history(job.snapshot(driven.pool), 1)
    assert {run: list(tasks) for run, tasks in history.runs.items()} == {
        RunId(1, 1000): [0, 1, 2],
        RunId(1, 2000): [0, 1, 2],
    }


async def test_an_assigned_wave_not_yet_created_returns_its_tasks_when_its_job_must_wait(open_pool, google):
    google.behaviour.mutations_per_minute = 0
    driven, job = open_pool(), make_job(3)
    await driven.until(lambda: job.submitted, job)
    google.behaviour.mutations_per_minute = 6000
    pool_state = job.pool_states["pool"]
    pool_state.wait_cause, pool_state.snapshot = Cause(Reason.STORAGE_DIFFERS, "the storage was edited"), None
    await driven.until(lambda: not job.submitted, job)
    assert not google.jobs


@pytest.mark.parametrize("stops_siblings", [False, True])
async def test_the_launchers_codes_for_outputs_cost_no_other_task_its_try(open_pool, google, stops_siblings):
    google.behaviour.run_commands, google.behaviour.failure_stops_siblings = True, stops_siblings
    script = 'cd "$TASK_OUTPUT"; case $TASK_INDEX in 0) ;; 1 | 2) echo $TASK_INDEX >both;; 3) touch own;; esac'
    marker = google._emulator_state.folder / "buckets/work" / marker_path("gs://work")
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()
    driven = open_pool(storage={"url": "gs://work"})
    job = make_job(4, command=["sh", "-c", script], outputs="results", retries=0)
    await driven.finish(job)
    assert {0, 3} <= set(job.ledger.succeeded)
    assert {failure.reason for failure in job.ledger.recent_failures} == {"OutputConflict"}
    assert not driven.events
