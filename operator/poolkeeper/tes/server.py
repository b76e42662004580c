"""Puts the TES server together: its pools, its storage, its database and its token."""

import contextlib
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.client import Client
from poolkeeper.client.pool_storage import open_pool_storage
from poolkeeper.client.pools import read_pool
from poolkeeper.clock import Clock
from poolkeeper.home import Home
from poolkeeper.jobs.pool import Pool
from poolkeeper.storage import Store
from poolkeeper.storage.folder import FolderStore
from poolkeeper.tes.database import open_task_database
from poolkeeper.tes.dispatcher import TaskDispatcher
from poolkeeper.tes.gathering import GatherTimes
from poolkeeper.tes.job_follower import FollowerContext
from poolkeeper.tes.job_template import ServedPools, digest
from poolkeeper.tes.locations import StorageNames
from poolkeeper.tes.routes import TesRoutes

# How many seconds of quiet end a gathering. A job on a cloud may cost a boot.
_LOCAL_PAUSE = 0.5
_CLOUD_PAUSE = 5.0


@dataclass(frozen=True)
class TesOptions:
    """The flags of `poolkeeper tes`."""

    pools: Sequence[str]
    dedicated_pools: Sequence[str] = ()
    mounts: Sequence[str] = ()
    state_dir: Path | None = None
    gather_seconds: float | None = None
    # None makes a token, which is kept in the state folder.
    token: str | None = None


async def serve(
    client: Client, listener: socket.socket, options: TesOptions, announce: Callable[[Path, str], None]
) -> None:
    """Serves until it is cancelled. Calls `announce` with the state folder and the token, once it answers."""
    pools = [await read_pool(client.access, name) for name in dict.fromkeys([*options.pools, *options.dedicated_pools])]
    _check_pools(pools, options.dedicated_pools)
    clock = Clock()
    async with contextlib.AsyncExitStack() as stack:
        store = await stack.enter_async_context(_open_store(client, pools[0], options.mounts))
        storage = _storage_names(pools[0], options.mounts)
        served = ServedPools(
            tuple(dict.fromkeys(options.pools)), storage, tuple(dict.fromkeys(options.dedicated_pools))
        )
        state_dir = options.state_dir or Home.current().path / "tes" / f"{client.namespace}-{digest(store.url(''))}"
        database = await stack.enter_async_context(open_task_database(state_dir))
        token = options.token or _kept_token(state_dir)
        pause = options.gather_seconds
        if pause is None:
            pause = _CLOUD_PAUSE if any(pool.spec.azure or pool.spec.google for pool in pools) else _LOCAL_PAUSE
        context = FollowerContext(client, database, storage, clock)
        dispatcher = TaskDispatcher(context, store, served, GatherTimes.after_pause(pause))
        await dispatcher.load()
        runner = web.AppRunner(
            TesRoutes(dispatcher, database, storage, token, clock).application(), access_log=None, shutdown_timeout=5
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        announce(state_dir, token)
        await dispatcher.run()


def _check_pools(pools: Sequence[Pool], dedicated: Sequence[str]) -> None:
    first = pools[0]
    for pool in pools:
        if pool.spec.local and not pool.spec.local.containers:
            why = "where they would share paths such as /work, and use other programs than their image's"
            raise Problem(Reason.INVALID_SPEC, f"pool {pool.name} runs tasks on the host, {why}; set local.containers")
        if pool.name in dedicated and pool.spec.on_spot:
            advice = "give --dedicated-pool a pool with capacity: Dedicated"
            raise Problem(Reason.INVALID_SPEC, f"pool {pool.name} has spot nodes, which can be preempted; {advice}")
        if not pool.has_storage:
            raise Problem(Reason.STORAGE_UNUSABLE, f"pool {pool.name} has no storage; set its spec.storage")
        if not set(pool.storage_names) & set(first.storage_names):
            why = f"pools {first.name} and {pool.name} have different storage"
            raise Problem(Reason.STORAGE_DIFFERS, f"{why}; give them the same, or start a server for each")


def _open_store(client: Client, pool: Pool, mounts: Sequence[str]) -> AbstractAsyncContextManager[Store]:
    """`cp` reaches a claim through a pod, which lives too briefly for a server. So a claim needs a URL or a mount."""
    storage = pool.spec.storage
    if not pool.spec.kubernetes or (storage and storage.url and storage.credentials_secret):
        return open_pool_storage(client.access, pool.name, _ignore)
    if mounted := next(filter(os.path.isdir, mounts), None):
        # Pods run as other users than the server, and they write their results in the folders that it makes.
        os.umask(0)
        return contextlib.nullcontext(FolderStore(Path(mounted), unlistable=_ignore))
    advice = "mount it here and pass --mount, or set the pool's storage.url and storage.credentialsSecret"
    raise Problem(Reason.STORAGE_UNUSABLE, f"the server can't reach the claim of pool {pool.name}; {advice}")


def _ignore(_problem: Problem) -> None:
    """A file that vanishes while its folder is listed is no fault, since tasks remove their own."""


def _storage_names(pool: Pool, mounts: Sequence[str]) -> StorageNames:
    local = pool.status.local_storage if pool.spec.local else None
    url = pool.spec.storage.url if pool.spec.storage else None
    return StorageNames.of(url, local.path if local else None, mounts)


def _kept_token(state_dir: Path) -> str:
    """A server that is started again has the same token, so that a workflow goes on."""
    file = state_dir / "token"
    file.touch(mode=0o600)
    if not file.read_text().strip():
        file.write_text(f"{secrets.token_hex(24)}\n")
    return file.read_text().strip()
