"""Cancels the ArrayJobs that a killed run has left, before this run writes the same files."""

import asyncio
from collections.abc import Sequence
from http import HTTPStatus

from snakemake_interface_common.exceptions import WorkflowError

from poolkeeper.client import Client, Problem, connect
from snakemake_executor_plugin_poolkeeper import runs
from snakemake_executor_plugin_poolkeeper.cancelling import cancel_and_wait
from snakemake_executor_plugin_poolkeeper.internals import logger
from snakemake_executor_plugin_poolkeeper.settings import ExecutorSettings


async def cancel_recorded(others: Sequence[runs.OtherRun], our_files: set[str], settings: ExecutorSettings) -> None:
    """Cancels the ArrayJobs of dead runs that left a record in `.snakemake`.

    Several live runs may share a working directory, as long as they share no file.
    """
    for run in others:
        shared = run.outputs() & our_files
        if run.is_alive and shared:
            raise WorkflowError(
                f"another Snakemake, process {run.record.pid} on {run.record.host}, is still making {min(shared)}. "
                "Wait for it, or end it"
            )
        # Snakemake has let us lock these files, so a run that still claims them was unlocked as dead.
        if run.is_alive is False or shared:
            await _cancel_run(run, settings)


async def _cancel_run(run: runs.OtherRun, settings: ExecutorSettings) -> None:
    record = run.record
    kubeconfig = record.kubeconfig if run.is_on_this_host else settings.kubeconfig
    if names := run.array_jobs():
        try:
            async with connect(record.namespace, record.context, kubeconfig) as client:
                await _cancel_all(client, names)
        except (Problem, WorkflowError) as error:
            raise WorkflowError(
                f"an earlier run has left {', '.join(names)} in namespace {record.namespace}: {error}\n"
                f"If you know that none of their tasks runs, delete {run.folder}"
            ) from None
    run.forget()


async def cancel_unrecorded(client: Client) -> None:
    """Cancels this folder's ArrayJobs whose run has no record, since people often delete `.snakemake` to unlock it."""
    try:
        jobs = await client.jobs(f"{runs.WORKDIR_LABEL}={runs.workdir_id()}")
    except Problem as problem:
        if getattr(problem, "status", None) == HTTPStatus.FORBIDDEN:
            return
        raise WorkflowError(f"can't look for ArrayJobs that an earlier run has left: {problem}") from None
    run_ids = {job.name: job.body["metadata"]["labels"].get(runs.RUN_LABEL, "") for job in jobs if not job.has_ended}
    await _cancel_all(client, [name for name, run_id in run_ids.items() if not runs.is_recorded(run_id)])


async def _cancel_all(client: Client, names: Sequence[str]) -> None:
    async def cancel(name: str) -> None:
        logger.info(f"ArrayJob {name}: left by an earlier run; making sure that it has ended")
        if await cancel_and_wait(client, name):
            logger.info(f"ArrayJob {name}: cancelled")

    for outcome in await asyncio.gather(*map(cancel, names), return_exceptions=True):
        if outcome is not None:
            raise outcome
