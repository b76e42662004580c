"""Ends an ArrayJob, so that other tasks may write its files."""

import asyncio

from snakemake_interface_common.exceptions import WorkflowError

from poolkeeper.client import Client, Problem

# A cloud may take minutes to stop a task.
_TIMEOUT = 300.0


async def cancel_and_wait(client: Client, name: str, patience: float = _TIMEOUT) -> bool:
    """Cancels an ArrayJob and waits until it has ended. Returns False if it had already ended.

    Raises WorkflowError if one of its tasks may still run.
    """
    had_ended = True
    try:
        async with asyncio.timeout(patience):
            had_ended = (await client.job(name)).has_ended
            if not had_ended:
                await client.cancel(name)
                async for _ in client.watch(name):
                    pass
    except TimeoutError:
        raise WorkflowError(
            f"ArrayJob {name} has not ended {patience:g} s after it was cancelled, so its tasks may still write files. "
            f"Is the operator running? See: poolkeeper status -n {client.namespace} {name}"
        ) from None
    except Problem as problem:
        # The finalizer keeps an ArrayJob until its tasks are gone.
        if problem.cause.reason != "InputNotFound":
            advice = f"poolkeeper cancel -n {client.namespace} {name}"
            raise WorkflowError(f"ArrayJob {name} may still run: {problem}. Try: {advice}") from None
    return not had_ended
