"""Which Batch jobs an installation marks, finds and removes."""

from contextlib import asynccontextmanager

import pytest

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.google import names
from poolkeeper.backends.google.provider import GoogleProvider
from poolkeeper.backends.provider import CloudObject
from tests.backends.google_bench import google_fixture, open_pool_fixture  # noqa: F401
from tests.support.builders import make_job

MARK = "poolkeeper-installation"


@pytest.fixture(autouse=True)
def pretended_tasks(google):
    google.behaviour.run_commands = False


@asynccontextmanager
async def inventory_of(driven):
    inventory = await GoogleProvider().open_inventory(driven.pool, driven.secret, driven.context)
    yield inventory
    await inventory.close()


@pytest.mark.parametrize("prefix", ["", "x" * 63], ids=["short", "longer than a label"])
async def test_only_our_unended_jobs_are_held_and_removing_one_cancels_it(open_pool, google, prefix):
    ours, theirs, unmarked = (open_pool(mark, installation=mark) for mark in (f"{prefix}ours", f"{prefix}theirs", ""))
    await ours.finish(make_job())
    google.behaviour.queue_seconds, job = 1e9, make_job()
    for driven, its_job in ((ours, job), (theirs, make_job()), (unmarked, make_job())):
        await driven.step(its_job)
    _, running, *others = google.jobs.values()
    async with inventory_of(ours) as inventory, inventory_of(unmarked) as nothing:
        [held] = await inventory.cloud_objects()
        assert held == CloudObject("Google Batch job", running.id, "default", job.ref.uid, names.pool_digest("pool"))
        assert (await nothing.cloud_objects(), nothing.account) == ([], inventory.account)
        await inventory.remove(held)
    assert running.state.name.startswith("CANCEL")
    assert [(other.state.name, MARK in other.message.labels) for other in others] == [
        ("QUEUED", True),
        ("QUEUED", False),
    ]


@pytest.mark.parametrize(("extra", "is_marked"), [(25, True), (26, False)])
async def test_the_mark_never_takes_a_job_past_googles_limit_on_labels(open_pool, google, extra, is_marked):
    def labels(prefix, count):
        return {f"{prefix}{number}": "x" for number in range(count)}

    extras = {"labels": labels("job", extra), "allocationPolicy": {"labels": labels("vm", 24)}}
    job = make_job()
    await open_pool(installation="ours", google={"labels": labels("own", 32), "extraJobFields": extras}).finish(job)
    [sent] = (wave.message.labels for wave in google.jobs.values())
    assert (job.ledger.verdict, len(sent), MARK in sent) == (None, 63, is_marked)


async def test_a_pool_cannot_put_another_installations_mark_on_its_jobs(open_pool, google):
    await open_pool(installation="ours", google={"labels": {MARK: "theirs"}}).finish(make_job())
    assert [wave.message.labels[MARK] for wave in google.jobs.values()] == ["ours"]


async def test_an_inventory_needs_the_same_grant_as_its_pool(open_pool):
    with pytest.raises(Problem) as raised:
        async with inventory_of(open_pool(installation="ours", google={"credentialsSecret": None})):
            pass
    assert raised.value.cause.reason is Reason.IDENTITY_NOT_ALLOWED
