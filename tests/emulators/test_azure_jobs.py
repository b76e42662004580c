import pytest
from azure.batch import models

from tests.emulators.azure_support import FOREVER, batch_fixture, listed, refused, task_body, until  # noqa: F401


async def disable(batch, option):
    await batch.client.begin_disable_job("job", models.BatchJobDisableOptions(disable_tasks=option))


@pytest.mark.parametrize("fields", [{"id": "a.b"}, {"priority": 1001}, {"maxParallelTasks": 2}])
async def test_invalid_jobs_are_refused(batch, fields):
    with refused(400, "InvalidPropertyValue"):
        await batch.add_job(**fields)


async def test_only_unfinished_jobs_count_against_the_quota(batch):
    batch.behaviour.active_job_quota = 1
    await batch.add_job()
    with refused(409, "JobExists"):
        await batch.add_job("JOB")
    with refused(409, "ActiveJobAndScheduleQuotaReached"):
        await batch.add_job("next")
    await (await batch.client.begin_terminate_job("job", polling_interval=0.01)).result()
    await batch.add_job("next")
    found = batch.client.list_jobs(filter="state eq 'active' and executionInfo/poolId eq 'pool'")
    assert [job.id for job in await listed(found)] == ["next"]


async def test_terminating_ends_running_tasks_and_strands_queued_ones(batch):
    await batch.start()
    await batch.start_gated()
    await batch.add_tasks(task_body("queued"))
    batch.behaviour.transition_seconds = FOREVER
    await batch.client.begin_terminate_job("job")
    with refused(409, "JobBeingTerminated"):
        await batch.add_tasks(task_body("late"))
    batch.behaviour.transition_seconds = 0
    await batch.job_becomes("completed")
    with refused(409, "JobCompleted"):
        await batch.client.reactivate_task("job", "gated")
    states = {task.id: task.state for task in await listed(batch.client.list_tasks("job"))}
    assert states == {"gated": "completed", "queued": "active"}


async def test_deleting_erases_tasks_and_files(batch):
    await batch.start()
    await batch.add_tasks(task_body("a"))
    await batch.task_becomes("a")
    await batch.start_gated()
    batch.behaviour.transition_seconds = FOREVER
    await batch.client.begin_delete_job("job")
    with refused(409, "JobBeingDeleted"):
        await batch.add_job()
    batch.behaviour.transition_seconds = 0
    await until(lambda: not batch.emulator.jobs)
    with refused(404, "JobNotFound"):
        await batch.client.get_task("job", "a")
    assert not list(batch.folder.rglob("stdout.txt"))


async def test_automatic_termination_takes_an_empty_job_for_finished(batch):
    await batch.add_job(onAllTasksComplete="terminatejob")
    assert (await batch.job_becomes("completed")).execution_info.termination_reason == "AllTasksComplete"


async def test_automatic_termination_cannot_be_undone(batch):
    await batch.start()
    gate = await batch.start_gated()
    await batch.client.update_job("job", models.BatchJobUpdateOptions(all_tasks_complete_mode="terminatejob"))
    with refused(400, "InvalidPropertyValue"):
        await batch.client.update_job("job", models.BatchJobUpdateOptions(all_tasks_complete_mode="noaction"))
    gate.touch()
    await batch.job_becomes("completed")


async def test_disabling_can_wait_for_running_tasks(batch):
    await batch.start()
    gate = await batch.start_gated()
    await batch.add_tasks(task_body("queued"))
    await disable(batch, "wait")
    with refused(409, "OperationInvalidForCurrentState"):
        await batch.client.begin_enable_job("job")
    gate.touch()
    await batch.job_becomes("disabled")
    counts = (await batch.client.get_job_task_counts("job")).task_counts
    assert (counts.succeeded, counts.active) == (1, 1)
    await batch.client.begin_enable_job("job")
    await batch.task_becomes("queued")


@pytest.mark.parametrize(("option", "state"), [("requeue", "active"), ("terminate", "completed")])
async def test_disabling_can_end_running_tasks(batch, option, state):
    await batch.start()
    await batch.start_gated()
    await disable(batch, option)
    await batch.job_becomes("disabled")
    assert (await batch.client.get_task("job", "gated")).state == state
