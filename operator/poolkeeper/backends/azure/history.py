"""After a restore, ends or adopts a job's work in Azure that its ledger doesn't know, and reads its other runs."""

from collections.abc import Sequence

from pyroaring import BitMap

from poolkeeper.backends.accounts import run_concurrently
from poolkeeper.backends.azure import ids, marks, provider_state
from poolkeeper.backends.azure.client import AzureClient, JobSummary
from poolkeeper.backends.azure.task_state import TaskState
from poolkeeper.backends.history import RunHistory, RunId, tasks_by_run
from poolkeeper.backends.protocol import Host
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import Assignment, JobSnapshot

_UNFINISHED = ("active", "preparing", "running")
_ENDING = ("terminating", "deleting")
_DELETIONS_A_PASS = 500


def prefix_of(snapshot: JobSnapshot, pool: Pool) -> str:
    """Return the id prefix of the job's Batch jobs that this pool may end. Its other pools may share the account."""
    return ids.job_prefix(snapshot.job.uid, pool.uid if snapshot.spec.has_several_pools else "")


async def check(
    client: AzureClient, pool: Pool, host: Host, snapshot: JobSnapshot, first_run: int, earlier_pools: Sequence[str]
) -> RunHistory:
    runs: dict[str, RunId] = {}
    is_ending = False
    batch_jobs = list(await client.find_jobs(prefix_of(snapshot, pool)))
    if snapshot.spec.has_several_pools:
        for pool_uid in earlier_pools:
            batch_jobs += await client.find_jobs(ids.job_prefix(snapshot.job.uid, pool_uid))
    for batch_job in batch_jobs:
        if (number := ids.run_number(batch_job.id)) is not None:
            runs[batch_job.id] = RunId(number, marks.run_began(batch_job.metadata))
            is_ending |= await _end_unknown(client, pool, host, snapshot, batch_job)
    if is_ending:
        return RunHistory(is_ending=True)
    held = []
    for job_id, run in runs.items():
        tasks = []
        if run.number >= first_run and run != RunId.of(snapshot.job):
            tasks = await client.find_tasks(job_id, states=())
        held.append((run, [task.task for task in tasks]))
    return RunHistory(tasks_by_run(held))


def _generation_in_use(pool: Pool, snapshot: JobSnapshot, batch_job: JobSummary) -> int | None:
    """Return the Batch job's generation if the ledger knows the Batch job, or would give it the next task."""
    job = snapshot.job
    if marks.run_began(batch_job.metadata) != job.began or (snapshot.over and not snapshot.submitted):
        return None
    generation = ids.generation(batch_job.id, ids.job_id(job.uid, pool.uid, job.rerun))
    state = snapshot.provider_state
    in_use = (provider_state.generation(state), *provider_state.superseded(state))
    return generation if generation in in_use else None


async def _end_unknown(
    client: AzureClient, pool: Pool, host: Host, snapshot: JobSnapshot, batch_job: JobSummary
) -> bool:
    """End the Batch job, or those of its tasks, that the ledger doesn't know. True if any of that may still run."""
    if batch_job.state == "completed":
        return False
    if batch_job.state in _ENDING:
        return True
    generation = _generation_in_use(pool, snapshot, batch_job)
    if generation is None:
        await client.terminate_job(batch_job.id)
        return True
    tasks = await client.find_tasks(batch_job.id, _UNFINISHED)
    snapshot = host.snapshot(snapshot.job) or snapshot
    if generation == provider_state.generation(snapshot.provider_state):
        _adopt(pool, host, snapshot, tasks)
        snapshot = host.snapshot(snapshot.job) or snapshot
    known = provider_state.for_generation(snapshot, generation).submitted
    unknown = [task for task in tasks if task.task not in known or task.attempt != snapshot.attempt(task.task)]
    task_ids = [ids.task_id(task.task, task.attempt) for task in unknown[:_DELETIONS_A_PASS]]
    await run_concurrently(client.delete_task(batch_job.id, task_id) for task_id in task_ids)
    return bool(unknown)


def _adopt(pool: Pool, host: Host, snapshot: JobSnapshot, tasks: list[TaskState]) -> None:
    """Assign the tries that the job would submit anyway, so that they keep their progress.

    A rationed job adopts nothing, since its tries must first be planned and paid for.
    """
    storage = pool.spec.storage
    if snapshot.over or snapshot.may_hand_back_tasks or provider_state.after_edit(snapshot, storage):
        return
    due = BitMap([task.task for task in tasks if task.attempt == snapshot.attempt(task.task)]) & snapshot.ready
    if due:
        host.assign(Assignment(snapshot.job, due, provider_state.after_adding(snapshot, due, storage)))
