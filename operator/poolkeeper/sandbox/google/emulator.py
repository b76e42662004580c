"""Starts and stops the emulated services, and lets a test inspect them and make them fail."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Self

from poolkeeper.sandbox.certificates import Certificate
from poolkeeper.sandbox.containers import Engine
from poolkeeper.sandbox.google.batch_server import serve_batch
from poolkeeper.sandbox.google.behaviour import EmulatorState, GoogleBehaviour
from poolkeeper.sandbox.google.compute import ComputeService
from poolkeeper.sandbox.google.gate import Fault, RequestGate
from poolkeeper.sandbox.google.identity import ServiceAccount
from poolkeeper.sandbox.google.job import EmulatedJob
from poolkeeper.sandbox.google.log_service import LogService
from poolkeeper.sandbox.google.quotas import Quotas
from poolkeeper.sandbox.google.rest_server import billing_routes, compute_routes, logging_routes, serve_rest
from poolkeeper.sandbox.google.scheduler import Scheduler
from poolkeeper.sandbox.google.service import BatchService


class GoogleEmulator:
    """Batch, Compute Engine, Logging and Billing on free loopback ports, whose delays pass `speedup` times faster.

    A task's latest output is `stdout.txt` and `stderr.txt` in `folder/<job id>/<task index>/`. With an engine,
    containers are real, and mount `folder/buckets/<bucket>` and `folder/nfs/<server>/<path>`.
    """

    batch_endpoint: str
    compute_endpoint: str
    logging_endpoint: str
    billing_endpoint: str

    def __init__(
        self, folder: Path, certificate: Certificate, speedup: float = 300, *, engine: Engine | None = None
    ) -> None:
        self.account = ServiceAccount()
        self._certificate = certificate
        self._emulator_state = EmulatorState(folder, speedup, engine)
        self._quotas = Quotas(self._emulator_state)
        self._gate = RequestGate(self._emulator_state, self.account)
        self._scheduler = Scheduler(self._emulator_state, self._quotas)
        self.key_json = self.account.key_json
        self.calls: Counter[str] = self._gate.calls
        self.peak_usage = self._quotas.peak_usage  # counts the emulator's own VMs, but not `other_usage`

    async def __aenter__(self) -> Self:
        emulator_state = self._emulator_state
        gate = self._gate
        certificate = self._certificate
        async with AsyncExitStack() as stack:
            stack.push_async_callback(_cancel_and_wait, asyncio.create_task(self._scheduler.run()))
            batch = serve_batch(BatchService(emulator_state, self._scheduler), gate, certificate)
            compute = serve_rest(
                compute_routes(ComputeService(emulator_state, self._quotas, self._scheduler), gate), certificate
            )
            logging = serve_rest(logging_routes(LogService(emulator_state, self._scheduler), gate), certificate)
            self.batch_endpoint = await stack.enter_async_context(batch)
            self.compute_endpoint = await stack.enter_async_context(compute)
            self.logging_endpoint = await stack.enter_async_context(logging)
            billing = serve_rest(billing_routes(emulator_state, gate), certificate)
            self.billing_endpoint = await stack.enter_async_context(billing)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()
        await self._emulator_state.mounts.close()

    @property
    def behaviour(self) -> GoogleBehaviour:
        return self._emulator_state.behaviour

    @behaviour.setter
    def behaviour(self, behaviour: GoogleBehaviour) -> None:
        self._emulator_state.behaviour = behaviour

    @property
    def secrets(self) -> dict[str, str]:
        """The values in Secret Manager, by `projects/P/secrets/S/versions/V`."""
        return self._emulator_state.secrets

    @property
    def jobs(self) -> dict[str, EmulatedJob]:
        """A copy of the table of jobs, by job id. Where locations share an id, the newest job is shown."""
        return {job.id: job for job in self._scheduler.jobs()}

    @property
    def vm_paths(self) -> list[str]:
        """The resource paths of the VMs that exist now."""
        return self._scheduler.all_vm_paths()

    @property
    def quota_events(self) -> int:
        return self._quotas.shortage_events

    def preempt(self, count: int | None = None) -> int:
        """Take back Spot VMs, busy ones first, and return how many."""
        return self._scheduler.preempt(count)

    def break_vm(self, exit_code: int) -> int:
        """Fail the tasks of one busy VM, and return how many VMs broke."""
        if not 50002 <= exit_code <= 50006:
            raise ValueError("a VM fault has an exit code from 50002 to 50006")
        return self._scheduler.break_vm(exit_code)

    def fail_next(self, rpc: str, fault: Fault, times: int = 1) -> None:
        self._gate.fail_next(rpc, fault, times)

    def reset(self) -> None:
        """Restore the default behaviour and clear faults and counters. Jobs carry on."""
        self.behaviour = GoogleBehaviour()
        self._gate.reset()
        self._quotas.shortage_events = 0
        self.peak_usage.clear()


async def _cancel_and_wait(task: asyncio.Task[None]) -> None:
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
