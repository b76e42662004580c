"""The Google backend on its emulator, with no cluster. A test drives the passes."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest
from pyroaring import BitMap

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.accounts import Accounts
from poolkeeper.backends.google import provider_state
from poolkeeper.backends.google.backend import GoogleBackend
from poolkeeper.backends.google.provider import connect_sdk
from poolkeeper.backends.provider import Context
from poolkeeper.backends.storage_files import write_nowhere
from poolkeeper.planning.autoscaling import Scaler
from poolkeeper.planning.pace import Pace
from poolkeeper.sandbox.google import GoogleEmulator
from poolkeeper.settings import Settings
from tests.support.builders import make_pool

# Nothing that the backend waits out ends within a test, unless the test shortens it.
PATIENT = Pace(poll=0.02, boot=1e6, scale_down_after=1e6)


class DrivenPool:
    """Also the backend's host. It checks that no report leaves the note and the ledger at odds."""

    def __init__(self, emulator, pool, context):
        self._emulator, self.pool, self.context, self.events, self._jobs = emulator, pool, context, [], {}
        self._scaler, self._checked = Scaler(pool.status, context.pace), set()
        self.suspected = []
        self.backend = GoogleBackend(pool, self, context, connect_sdk, write_nowhere)

    def report(self, ref, *task_events):
        job = self._jobs[ref]
        for task_event in task_events:
            job.apply_event(self.pool, task_event, time.time())
        assert (
            BitMap().union(*(wave.unreported for wave in self.provider_state(job).waves))
            == self.snapshot(ref).submitted
        )

    def snapshot(self, ref):
        return self._jobs[ref].snapshot(self.pool)

    def provider_state(self, job):
        return provider_state.decode(job.snapshot(self.pool).provider_state)

    async def follow(self, snapshots, read):
        failures = {}
        for snapshot in snapshots:
            try:
                await read(snapshot)
            except Problem as problem:
                failures[snapshot.job.uid] = problem.cause
        return failures

    carry_out = follow

    def suspect_restore(self, job):
        self.suspected.append(job)

    async def secret(self, name):
        return {"key.json": self._emulator.key_json}

    def event(self, cause, job=None):
        self.events.append(cause)

    def _check(self, job):
        self._checked.add(job)
        for cause in self.backend.check(job.task):
            (self.event if cause.reason is Reason.FIELD_IGNORED else job.stop)(cause)

    async def step(self, *jobs):
        backend, pool = self.backend, self.pool
        self._jobs = {job.ref: job for job in jobs if not job.finished}

        def snapshots():
            return [job.snapshot(pool) for job in self._jobs.values()]

        pool.node = await backend.node_size()
        self.seen = await backend.observe(snapshots())
        for job in set(self._jobs.values()) - self._checked:
            self._check(job)
        target = self._scaler.decide(pool, self.seen, snapshots(), time.time())
        assignments = backend.plan(snapshots(), target)
        for assignment in assignments:
            self._jobs[assignment.job].assign(pool, assignment)
        await backend.converge(snapshots(), assignments, target)
        for job in self._jobs.values():
            if job.over and await backend.withdraw(job.snapshot(pool), erase=False):
                job.finish(time.time())

    async def until(self, holds, *jobs):
        async with asyncio.timeout(60):
            await self.step(*jobs)
            while not holds():
                await asyncio.sleep(0.02)
                await self.step(*jobs)

    async def finish(self, *jobs):
        await self.until(lambda: all(job.finished for job in jobs), *jobs)


@pytest.fixture(name="google")
async def google_fixture(tmp_path, certificate):
    async with GoogleEmulator(tmp_path / "google", certificate, speedup=30_000) as emulator:
        # At this speed the real limits would pass in seconds.
        emulator.behaviour.max_queued_seconds = emulator.behaviour.retention_seconds = 1e9
        yield emulator


@pytest.fixture(name="open_pool")
async def open_pool_fixture(google, certificate):
    endpoints = {"google_batch_endpoint": google.batch_endpoint, "google_compute_endpoint": google.compute_endpoint}
    endpoints["google_logging_endpoint"] = google.logging_endpoint
    settings, accounts = Settings(cloud_ca_file=certificate.cert_file, **endpoints), Accounts()
    async with AsyncExitStack() as stack:

        def open_pool(uid="pool", pace=PATIENT, installation="", **fields):
            pool = make_pool("google", **fields)
            pool.uid = uid
            driven = DrivenPool(google, pool, Context(settings, pace, accounts=accounts, installation=installation))
            stack.push_async_callback(driven.backend.close)
            return driven

        yield open_pool
