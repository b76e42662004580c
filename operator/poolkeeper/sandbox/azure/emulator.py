"""Starts and stops the emulated service, and lets a test look into it and disturb it."""

import asyncio
from pathlib import Path
from typing import Self, get_args

from aiohttp import web

from poolkeeper.sandbox.azure import execution, jobs, nodes, pools
from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.authentication import Logins
from poolkeeper.sandbox.azure.behaviour import AzureBehaviour
from poolkeeper.sandbox.azure.faults import Fault
from poolkeeper.sandbox.azure.server import ROUTE_NAMES, Server
from poolkeeper.sandbox.certificates import LOOPBACK, Certificate
from poolkeeper.sandbox.containers import Engine

_TICK_SECONDS = 15
_BROKEN_STATES = ("unusable", "starttaskfailed", "offline", "unknown")


class AzureEmulator(Logins):
    """A Batch account on a free loopback port, in which the service's own delays pass `speedup` times faster."""

    def __init__(
        self, folder: Path, certificate: Certificate, speedup: float = 300, engine: Engine | None = None
    ) -> None:
        super().__init__()
        self._certificate = certificate
        self._account = Account(self.account_name, folder.resolve(), speedup, engine)
        self._server = Server(self._account, self)
        self.pools = self._account.pools
        self.jobs = self._account.jobs
        self.calls = self._server.calls
        self.authenticator = self._server.authenticator

    @property
    def endpoint(self) -> str:
        return self._account.endpoint

    @property
    def behaviour(self) -> AzureBehaviour:
        return self._account.behaviour

    @behaviour.setter
    def behaviour(self, behaviour: AzureBehaviour) -> None:
        self._account.behaviour = behaviour

    async def __aenter__(self) -> Self:
        self._runner = web.AppRunner(
            self._server.application(), access_log=None, handler_cancellation=True, shutdown_timeout=1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, 0, ssl_context=self._certificate.server_context()).start()
        [(_, port)] = self._runner.addresses
        self._account.endpoint = f"https://{LOOPBACK}:{port}"
        self._loops = [asyncio.create_task(self._keep_time()), asyncio.create_task(self._keep_scheduling())]
        return self

    async def __aexit__(self, *_: object) -> None:
        for loop in self._loops:
            loop.cancel()
        await asyncio.wait(self._loops)
        await execution.stop_and_wait([task for job in self.jobs.values() for task in job.running], "requeue")
        self._server.faults.reset()
        await self._runner.cleanup()
        await self._account.mounts.close()
        for loop in self._loops:
            if not loop.cancelled():
                loop.result()

    def preempt(self, pool_id: str | None = None, count: int | None = None) -> int:
        """Preempt spot nodes, busy ones first, and return how many. With no pool or no count, take all of them."""
        chosen = self.pools.values() if pool_id is None else [self.pools[pool_id]]
        victims = nodes.busiest((node for pool in chosen for node in nodes.live_spot(pool)), count)
        for node in victims:
            nodes.preempt(self._account, node)
        return len(victims)

    def break_nodes(self, pool_id: str, count: int, state: str = "unusable") -> None:
        """Break working nodes, busy ones first. Their tasks are requeued."""
        if state not in _BROKEN_STATES:
            raise ValueError(f"a broken node is one of {', '.join(_BROKEN_STATES)}, not {state}")
        working = (node for node in self.pools[pool_id].nodes.values() if not node.dead)
        for node in nodes.busiest(working, count):
            nodes.break_down(node, state)

    def fail_next(self, route: str, fault: Fault, times: int = 1) -> None:
        if route not in ROUTE_NAMES or fault not in get_args(Fault):
            raise ValueError(f"no such route or fault: {route}, {fault}")
        self._server.faults.planned[route].extend([fault] * times)

    def reset(self) -> None:
        """Restore the default behaviour, and forget faults and calls. Pools and jobs stay."""
        self.behaviour = AzureBehaviour()
        self._server.faults.reset()
        self.calls.clear()

    async def _keep_time(self) -> None:
        account = self._account
        while True:
            await asyncio.sleep(min(max(account.real(_TICK_SECONDS), 0.005), 0.25))
            lag = account.real(account.behaviour.counts_lag_seconds)
            for job in list(self.jobs.values()):
                jobs.advance(account, job)
                if lag:
                    job.lagging_counts.read(job.counts, lag)
            for pool in list(self.pools.values()):
                pools.advance(account, pool)
                if lag:
                    pool.lagging_counts.read(pool.node_counts(), lag)

    async def _keep_scheduling(self) -> None:
        while True:
            await self._account.may_schedule.wait()
            self._account.may_schedule.clear()
            execution.schedule(self._account)
