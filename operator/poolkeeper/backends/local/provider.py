"""Makes local pools known to the registry of backends."""

import asyncio
import os
from pathlib import Path

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.units import Resources
from poolkeeper.backends.local import machine
from poolkeeper.backends.local.folder import JobFolder
from poolkeeper.backends.local.output import FolderReader
from poolkeeper.backends.local.state_dir import hold_state_dir
from poolkeeper.backends.output import ClusterAccess, OutputReader
from poolkeeper.backends.protocol import Backend, Host
from poolkeeper.backends.provider import Context, Provider, SecretReader
from poolkeeper.jobs.pool import Billing, Pool, Traits, stated_node

_TRAITS = Traits(
    Billing.TRIES,
    polled=False,
    boots=False,
    keeps_journal=True,
    keeps_output=True,
    runs_while_observing=True,
    measures_memory=True,
    brings_storage=True,
)


class LocalProvider(Provider):
    """Opens the backend of a pool that runs tasks as processes, and reads or erases the folders of its jobs."""

    def traits(self, spec: PoolSpec) -> Traits:
        return _TRAITS

    def node_size_from_spec(self, spec: PoolSpec) -> Resources:
        return stated_node(spec, machine.resources())

    async def open(self, pool: Pool, host: Host, context: Context) -> Backend:
        from poolkeeper.backends.local.backend import LocalBackend

        settings = context.settings
        if not settings.allow_local:
            raise Problem(Reason.LOCAL_NOT_ALLOWED, "local pools are off; start the operator with --allow-local")
        if settings.local_namespaces and pool.namespace not in settings.local_namespaces:
            raise Problem(Reason.LOCAL_NOT_ALLOWED, "this namespace is not in the operator's --local-namespaces")
        return LocalBackend(pool, host, context, await hold_state_dir(pool.uid, context))

    async def open_output(self, pool: Pool, secret: SecretReader, context: Context) -> OutputReader:
        """Always raises: if a job has run here, its status names its folder, which `open_kept_output` reads."""
        raise Problem(Reason.INPUT_NOT_FOUND, f"no task of the job has run in pool {pool.name}")

    def open_kept_output(self, logs: str, access: ClusterAccess) -> OutputReader | None:
        return FolderReader(Path(logs), access.run_at_operator) if logs.startswith("/") else None

    async def erase_kept(self, job_uid: str, context: Context) -> bool:
        folder = JobFolder(context.settings.state_dir, job_uid)
        if not os.path.exists(folder.path):
            return False
        await hold_state_dir(folder, context)
        try:
            await asyncio.to_thread(folder.erase)
        finally:
            await context.accounts.leave(folder)
        return True
