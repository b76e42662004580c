"""Runs the operator process, from login to shutdown."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Collection
from typing import Any

from poolkeeper import metrics
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.provider import Context
from poolkeeper.backends.registry import PROVIDERS
from poolkeeper.controller.garbage_collection import collect_garbage_forever
from poolkeeper.controller.manager import Manager
from poolkeeper.controller.orphan_sweep import OrphanSweep
from poolkeeper.kube import server
from poolkeeper.kube.cluster import KubeCluster
from poolkeeper.kube.connection import Connection
from poolkeeper.kube.installation import resolve_installation_id
from poolkeeper.kube.leader import Leadership
from poolkeeper.kube.namespaces import empty_deleted_namespaces_forever
from poolkeeper.kube.sweep import Sweeper
from poolkeeper.kube.watch import start_kopf
from poolkeeper.planning.pace import Pace
from poolkeeper.settings import Settings

log = logging.getLogger(__name__)

_MAX_SECONDS_WITHOUT_LIST = 300.0


class Operator:
    """Serves metrics and health, waits to lead, and then runs the watches and the controller until it is stopped."""

    def __init__(self, settings: Settings, connection: Connection, for_pods: Connection | None) -> None:
        self._settings = settings
        self._connection = connection
        self._cluster = KubeCluster(connection)
        self._context = Context(settings, Pace().faster(settings.cloud_speedup), api=for_pods)
        self._clock = self._context.clock
        self._manager = Manager(self._cluster, self._context, PROVIDERS)
        self._sweeper = Sweeper(self._cluster, self._manager, settings.namespaces, self._clock)
        self._leadership = Leadership(connection, settings.lease, self._clock) if settings.lease else None
        self._leading = False
        self._stop = asyncio.Event()

    def _health_error(self) -> str | None:
        if stuck := list(self._manager.stuck_pools()):
            return f"the loops of these pools have stopped: {', '.join(stuck)}"
        if self._leading and self._clock.steady() - self._sweeper.swept_at > _MAX_SECONDS_WITHOUT_LIST:
            return "pools and jobs have not been listed for five minutes"
        return None

    def _stop_on_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.set)

    async def run(self) -> None:
        self._stop_on_signals()
        async with server.serve(self._settings, self._manager.export_metrics, self._health_error):
            work = asyncio.create_task(self._lead())
            stopped = asyncio.create_task(self._stop.wait())
            await asyncio.wait([work, stopped], return_when=asyncio.FIRST_COMPLETED)
            await _cancel([work, stopped])
            if not work.cancelled():
                work.result()

    async def _lead(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            # If any of these tasks ends, the operator stops.
            tasks: list[asyncio.Task[Any]] = []
            if self._leadership:
                stack.push_async_callback(self._leadership.release)
                await self._leadership.acquire()
                tasks.append(asyncio.create_task(self._leadership.renew_forever()))
            stack.push_async_callback(_cancel, tasks)
            stack.push_async_callback(self._manager.stop)
            self._leading = True
            self._sweeper.swept_at = self._clock.steady()
            metrics.LEADER.set(1)
            listed = await self._sweeper.list_all()
            self._context.installation = await resolve_installation_id(self._connection, self._settings.installation)
            tasks += await start_kopf(self._manager, self._settings.namespaces, self._sweeper.unread)
            # kopf has just taken the signals over.
            self._stop_on_signals()
            tasks.append(asyncio.create_task(self._cluster.events.send_forever()))
            await self._sweeper.wait_until_listed(listed)
            self._manager.start()
            log.info("started, with %d pools and jobs", len(listed))
            del listed
            tasks.append(asyncio.create_task(self._sweeper.sweep_forever()))
            tasks.append(asyncio.create_task(OrphanSweep(self._manager, PROVIDERS, self._context).run_forever()))
            tasks.append(asyncio.create_task(collect_garbage_forever(self._manager, PROVIDERS, self._context)))
            emptying = empty_deleted_namespaces_forever(self._connection, self._manager, self._settings.cloud_speedup)
            tasks.append(asyncio.create_task(emptying))
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            ended = done.pop()
            cause = "it was cancelled" if ended.cancelled() else repr(ended.exception())
            raise Problem(Reason.INTERNAL_ERROR, f"{ended.get_name()} stopped: {cause}")


async def _cancel(tasks: Collection[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def run_operator(settings: Settings) -> None:
    async with contextlib.AsyncExitStack() as stack:
        connection = await stack.enter_async_context(contextlib.aclosing(await Connection.open()))
        for_pods = None
        if settings.allow_kubernetes:
            # Pods have a connection of their own: each namespace's watch holds a socket, and none may delay the Lease.
            for_pods = await stack.enter_async_context(contextlib.aclosing(await Connection.open(sockets=0)))
        await Operator(settings, connection, for_pods).run()
