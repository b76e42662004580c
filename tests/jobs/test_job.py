import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyroaring import BitMap

from poolkeeper.api.units import Resources
from poolkeeper.controller.job_status import describe
from poolkeeper.jobs import migrations
from poolkeeper.jobs.indexes import first, format_indexes
from poolkeeper.jobs.snapshot import Assignment
from poolkeeper.jobs.task import Inputs
from poolkeeper.jobs.task_events import Ended, Interrupted, Outcome, Returned, Started
from tests.support.builders import ANY_POOL, end, make_job, make_pool, report, take


def snapshot(job):
    return job.snapshot(ANY_POOL)


def test_a_task_gets_its_retries_and_then_fails_for_good():
    job, attempts = make_job(retries=2), []
    while snapshot(job).free_slots:
        attempts.append(snapshot(job).attempt(*take(job)))
        end(job, 0, exit_code=1)
    assert (attempts, list(job.ledger.failed)) == ([1, 2, 3], [0])


def test_a_repeated_result_counts_once():
    job = make_job(retries=5)
    failure = Ended(*take(job), 1, Outcome.ERROR, exit_code=1)
    report(job, failure, failure)
    assert snapshot(job).attempt(0) == 2


def test_an_interruption_spends_no_retry():
    job = make_job()
    report(job, Interrupted(*take(job), handed_back=True))
    assert (snapshot(job).attempt(0), snapshot(job).free_slots, job.ledger.preemptions) == (1, 1, 1)


@pytest.mark.parametrize(("exit_code", "retried"), [(42, False), (1, True)])
def test_no_retry_exit_codes(exit_code, retried):
    job = make_job(retries=3, noRetryExitCodes=[42])
    end(job, *take(job), exit_code)
    assert bool(snapshot(job).free_slots) == retried


def test_a_job_stops_only_beyond_max_failed_tasks():
    job = make_job(9, maxFailedTasks=1)
    end(job, *take(job), 1)
    assert not job.over
    end(job, *take(job), 1)
    assert (job.over, snapshot(job).free_slots, job.ledger.verdict.reason) == (True, 0, "MaxFailedTasksExceeded")


def test_memory_grows_with_each_try_up_to_the_node():
    job, node = make_job(memory=100, retries=100, retryMemoryFactor=16), Resources(1000, 2000)
    assert [job.task.request(failures, node).memory for failures in (0, 1, 2, 100)] == [100, 1600, 2000, 2000]


def test_a_short_variable_does_not_garble_our_own_words():
    job = make_job()
    job.set_inputs(Inputs(hidden=("3",)))
    end(job, *take(job), exit_code=3)
    assert job.ledger.recent_failures[0].message == "exited with code 3"


@given(st.sets(st.integers(0, 200)), st.integers(0, 300))
def test_index_strings_read_back(indexes, count):
    spans = [[int(end) for end in part.split("-")] for part in format_indexes(BitMap(indexes), 9999).split(",") if part]
    assert [index for span in spans for index in range(span[0], span[-1] + 1)] == sorted(indexes)
    assert list(first(BitMap(indexes), count)) == sorted(indexes)[:count]


def test_a_million_interleaved_results_fit_their_status_and_their_config_map():
    job, chance = make_job(1_000_000), random.Random(1)
    for state in (job.ledger.succeeded, job.ledger.failed):
        chosen = BitMap(index for index in job.ready if chance.random() < 0.4)
        state.update(chosen)
        job.ready -= chosen
    status = describe(job)
    assert status.succeeded + status.failed + status.queued == 1_000_000
    assert status.indexes_truncated and status.succeeded_indexes.endswith(",...")
    assert len(json.dumps(status.wire())) < 128 * 1024
    stored = migrations.encode(job.ledger)
    assert len(stored) < 512 * 1024
    assert migrations.decode(stored, "", 0) == job.ledger


@pytest.mark.parametrize(("backend", "limit"), [("azure", 25), ("google", 25), ("google", 3)])
def test_one_rule_limits_interruptions_on_every_cloud(backend, limit):
    job = make_job(retries=5)
    pool = make_pool(backend, **({"google": {"maxInterruptions": limit}} if limit != 25 else {}))
    while job.ready:
        job.apply_event(pool, Interrupted(*take(job), handed_back=True), 0)
    (failure,) = job.ledger.recent_failures
    assert (job.ledger.preemptions, failure.reason, failure.attempt) == (limit + 1, "TooManyInterruptions", 1)


def test_a_snapshot_is_frozen_and_is_replaced_only_when_the_job_changes():
    job = make_job(3)
    before = snapshot(job)
    assert snapshot(job) is before
    take(job)
    report(job, Started(0, 5.0))
    running = snapshot(job)
    end(job, 0)
    assert (list(before.ready), before.has_share, dict(before.running)) == ([0, 1, 2], False, {})
    assert (list(running.submitted), running.running, running.succeeded) == ([0], {0: 5.0}, 0)


def test_a_task_cannot_be_assigned_twice():
    job = make_job(3)
    take(job)
    with pytest.raises(ValueError, match="not ready to start"):
        job.assign(ANY_POOL, Assignment(job.ref, BitMap([0, 1])))
    report(job, Returned(BitMap([0, 2])))
    assert list(job.ready) == [0, 1, 2]


def test_a_job_is_on_trial_while_failures_could_stop_it_and_outnumber_its_successes():
    job = make_job(300, retries=2, maxFailedTasks=0)
    states = [snapshot(job).may_hit_failure_limit]
    for exit_code in (0, 1, 1, 0, 0):
        end(job, *take(job), exit_code)
        states.append(snapshot(job).may_hit_failure_limit)
    assert states == [True, False, True, True, False, False]
    assert not snapshot(make_job(300)).may_hit_failure_limit


@pytest.mark.parametrize(("backend", "ready"), [("local", [1]), ("azure", [0, 1])])
def test_a_namesake_pool_inherits_a_share_only_on_the_same_backend(backend, ready):
    job, namesake = make_job(2), make_pool(backend)
    take(job)
    namesake.uid = "another"
    job.attach_pool(namesake)
    assert (list(job.ready), job.snapshot(namesake).unfinished) == (ready, 2)


def test_tries_that_follow_an_abandoned_pool_count_as_later_than_those_that_it_holds():
    job = make_job(outputs="out")
    pool = make_pool("azure")
    job.assign(pool, Assignment(job.ref, BitMap([0])))
    before = job.task.inputs.read_at
    job.abandon_work(pool)
    assert job.task.inputs.read_at > before
