import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyroaring import BitMap

from poolkeeper.api.units import Resources
from poolkeeper.reconcile.job_status import describe
from poolkeeper.scheduling import ledger
from poolkeeper.scheduling.indexes import first, format_indexes
from poolkeeper.scheduling.job import Inputs, Outcome, Result
from tests.support.builders import end, make_job


def test_a_task_gets_its_retries_and_then_fails_for_good():
    job, attempts = make_job(retries=2), []
    while job.startable:
        attempts.append(job.attempt(job.take_next()))
        end(job, 0, exit_code=1)
    assert (attempts, list(job.ledger.failed)) == ([1, 2, 3], [0])


def test_a_repeated_result_counts_once():
    job = make_job(retries=5)
    failure = Result(job.take_next(), 1, Outcome.ERROR, exit_code=1)
    job.record(failure)
    job.record(failure)
    assert job.attempt(0) == 2


def test_an_interruption_spends_no_retry():
    job = make_job()
    job.note_interruptions(job.take_next(), 1)
    job.give_back(BitMap([0]))
    assert (job.attempt(0), job.startable, job.ledger.preemptions) == (1, 1, 1)


@pytest.mark.parametrize(("exit_code", "retried"), [(42, False), (1, True)])
def test_no_retry_exit_codes(exit_code, retried):
    job = make_job(retries=3, noRetryExitCodes=[42])
    end(job, job.take_next(), exit_code)
    assert bool(job.startable) == retried


def test_a_job_stops_only_beyond_max_failed_tasks():
    job = make_job(9, maxFailedTasks=1)
    end(job, job.take_next(), 1)
    assert not job.over
    end(job, job.take_next(), 1)
    assert (job.over, job.startable, job.ledger.verdict.reason) == (True, 0, "MaxFailedTasksExceeded")


def test_memory_grows_with_each_try_up_to_the_node():
    job, node = make_job(memory=100, retries=100, retryMemoryFactor=16), Resources(1000, 2000)
    assert [job.request(attempt, node).memory for attempt in (1, 2, 3, 101)] == [100, 1600, 2000, 2000]


def test_a_short_variable_does_not_garble_our_own_words():
    job = make_job()
    job.inputs = Inputs(hidden=("3",))
    end(job, job.take_next(), exit_code=3)
    assert job.ledger.recent_failures[0].message == "exited with code 3"


@given(st.sets(st.integers(0, 200)), st.integers(0, 300))
def test_index_strings_read_back(indexes, count):
    spans = [[int(end) for end in part.split("-")] for part in format_indexes(BitMap(indexes), 9999).split(",") if part]
    assert [index for span in spans for index in range(span[0], span[-1] + 1)] == sorted(indexes)
    assert list(first(BitMap(indexes), count)) == sorted(indexes)[:count]


def test_a_million_interleaved_results_fit_their_status_and_their_config_map():
    job, chance = make_job(1_000_000), random.Random(1)
    for state in (job.ledger.succeeded, job.ledger.failed):
        chosen = BitMap(index for index in job.waiting if chance.random() < 0.4)
        state.update(chosen)
        job.waiting -= chosen
    status = describe(job)
    assert status.succeeded + status.failed + status.queued == 1_000_000
    assert status.indexes_truncated and status.succeeded_indexes.endswith(",...")
    assert len(json.dumps(status.wire())) < 128 * 1024
    stored = ledger.encode(job.ledger)
    assert len(stored) < 512 * 1024
    assert ledger.decode(stored) == job.ledger
