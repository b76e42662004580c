"""Local pools, for the registry."""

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
    def traits(self, spec: PoolSpec) -> Traits:
        return _TRAITS

    def named_node(self, spec: PoolSpec) -> Resources:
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
        """A job that has run here names its folder in its status, and is read from there."""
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
