import random

import pytest
from pyroaring import BitMap

from poolkeeper.api.units import Resources
from poolkeeper.controller.job_status import describe
from poolkeeper.jobs.launcher import STAGING_EXIT_CODE
from poolkeeper.jobs.records import Records, TryRecord, pack, unpack
from poolkeeper.jobs.task_events import Billed, Ended, Interrupted, Outcome, Place, Requeued, Returned, Started
from tests.support.builders import ANY_POOL, make_job, make_pool, report, take

MIB, GIB = 2**20, 2**30
PRICES = {"spot": 0.4, "dedicated": 4}


def rows(job):
    return [row for page in job.records.stored().pages for row in unpack(page)]


def succeed(job, pool=ANY_POOL, **fields):
    for index in take(job):
        job.apply_event(pool, Ended(index, 1, Outcome.SUCCEEDED, exit_code=0, **fields), 0)


def test_pages_give_back_what_went_in_across_restarts():
    chance, records, expected = random.Random(1), Records(), []
    for number in range(1800):
        item = chance.choice([None, "", "é\n" * 100])
        expected.append(
            TryRecord(0, chance.randrange(10**6), 1, "Error", 0, chance.choice([0, 1_800_000_000]), item=item)
        )
        records.add(expected[-1])
        if number % 700 == 0:
            records = Records(records.stored())
    assert [row for page in records.stored().pages for row in unpack(page)] == expected
    assert records.tries == 1800
    with pytest.raises(ValueError, match="incomplete or truncated"):
        unpack(pack(expected)[:40])


def test_every_kind_of_try_gets_one_row():
    job = make_job(count=3, retries=1)
    take(job, 3)
    report(job, Started(0, 5), Started(1, 6), Interrupted(0, 2, ran_for=9), Interrupted(1, 1, 7, True, is_timed=True))
    failure = Ended(0, 1, Outcome.ERROR, 2.5, 3, place=Place("node-a", "Spot"))
    report(job, failure, failure, Started(2, 8), Returned(BitMap([2])))
    assert [(row.task, row.outcome, row.seconds, row.exit_code, row.node) for row in rows(job)] == [
        (0, "Interrupted", None, None, None),
        (0, "Interrupted", None, None, None),
        (1, "Interrupted", 7, None, None),
        (0, "Error", 2.5, 3, "node-a"),
        (2, "Stopped", None, None, None),
    ]


def test_a_try_that_stops_before_it_is_handed_back_gets_one_row():
    job = make_job(count=3)
    tasks = BitMap(take(job, 3))
    report(job, *(Started(index, 5) for index in tasks), Interrupted(0), Requeued(tasks))
    report(job, Ended(1, 1, Outcome.ERROR, 1, 3), Returned(tasks))
    assert [(row.task, row.outcome) for row in rows(job)] == [(0, "Interrupted"), (1, "Error"), (2, "Stopped")]


def test_times_are_summed_up():
    job = make_job(count=5)
    for seconds in (10, 3456.7, 61, 20, 432):
        succeed(job, seconds=seconds)
    assert describe(job).usage.wire() == {"medianSeconds": 61, "longestSeconds": 3456.7}


def test_a_job_pays_for_its_share_of_shared_nodes():
    pool, job = make_pool("azure", prices=PRICES), make_job(count=3, cpu=1, memory="4Gi")
    for capacity in ("Spot", "Dedicated", None):
        succeed(job, pool, seconds=1800, place=Place(capacity=capacity))
    assert [row.price_an_hour for row in rows(job)] == [0.2, 2, None]
    # The pool can have only spot nodes, so the third counts as that.
    assert describe(job).usage.cost == pytest.approx(0.1 + 1 + 0.1)


def test_tries_too_quick_to_time_cost_zero():
    job = make_job(count=3, cpu=1)
    succeed(job, make_pool("azure", prices=PRICES), seconds=0.0, place=Place(capacity="Spot"))
    assert describe(job).usage.cost == 0


@pytest.mark.parametrize("seed", range(5))
def test_what_was_charged_while_such_tries_ran_is_taken_back_to_exactly_zero(seed):
    chance = random.Random(seed)
    pool, job = make_pool("azure", prices=PRICES), make_job(count=3, cpu=1)
    tasks = take(job, 3)
    place = Place(capacity="Spot", started=100)
    for index in tasks:
        job.apply_event(pool, Started(index, 100, place), 100)
        job.collect_charges(pool, 100 + index / 3 + chance.random() / 3)
    assert describe(job).usage.cost > 0
    for index in tasks:
        job.apply_event(pool, Ended(index, 1, Outcome.SUCCEEDED, 0.0, 0, place=place), 101)
    assert str(describe(job).usage.cost) == "0.0"


def test_a_job_pays_for_the_whole_of_its_own_nodes():
    pool, job = make_pool("google", prices=PRICES), make_job()
    succeed(job, pool, seconds=1800, place=Place(capacity="Spot"))
    for billed in (Billed(0, 100, True, False), Billed(1, 900, False, False), Billed(0, 36000, True, True)):
        job.apply_event(pool, billed, 0)
    # After a restart, the backend knows less of a wave that still runs.
    job.apply_event(pool, Billed(1, 300, False, False), 0)
    assert describe(job).usage.cost == pytest.approx(4 + 1)


@pytest.mark.parametrize(
    ("booked", "peaks", "advice"),
    [
        ("8Gi", [900 * MIB] * 5, "no try used more than 900Mi; memory: 2Gi would fit more on a node"),
        ("8Gi", [900 * MIB] * 4, None),
        ("8Gi", [4 * GIB] * 5, None),
        ("1Gi", [3 * GIB], "a try used 3.0Gi, which is more than it booked; ask for memory: 4Gi"),
        (None, [20 * MIB] * 5, None),
        ("8Gi", [None] * 5, None),
    ],
)
def test_advice_is_given_only_when_it_is_plain(booked, peaks, advice):
    job = make_job(count=9, memory=booked)
    for peak in peaks:
        succeed(job, seconds=1, peak_memory=peak)
    assert describe(job).usage.advice == advice


def test_a_kill_names_the_memory_that_the_try_itself_had_booked():
    job = make_job(memory="2Gi")
    take(job)
    report(job, Ended(0, 1, Outcome.ERROR, 1, 137, place=Place(request=Resources(1000, 3 * GIB))))
    status = describe(job)
    assert status.recent_failures[0].message.endswith("memory is the likely cause, and it had booked 3Gi")
    assert status.usage.advice == "a try was killed with 3Gi booked; ask for memory: 6Gi"


@pytest.mark.parametrize(
    ("output", "reason", "message"),
    [
        ([b"poolkeeper: staging failed: can't write out/a\n"], "StagingFailed", "can't write out/a"),
        ([b"the command's own\n"], "Error", "exited with code 213"),
        (None, "StagingFailed", "its files or outputs could not be staged"),
    ],
)
def test_the_launchers_exit_code_is_checked_against_its_line(output, reason, message):
    pool, job = make_pool(showFailedOutput=False), make_job(outputs="out")
    take(job)
    job.apply_event(pool, Ended(0, 1, Outcome.ERROR, 1, STAGING_EXIT_CODE), 0)
    job.record_log_tail(pool, *job.unread, output)
    (failure,) = describe(job).recent_failures
    assert (failure.reason, failure.message, failure.output, rows(job)[0].outcome) == (reason, message, None, reason)
    assert not job.unread


def test_output_that_cannot_be_masked_is_not_read():
    job = make_job(env=[{"name": "KEY", "valueFrom": {"secretManager": "projects/p/secrets/s/versions/1"}}])
    take(job)
    report(job, Ended(0, 1, Outcome.ERROR, 1, 1))
    assert not job.unread
