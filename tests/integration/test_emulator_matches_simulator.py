"""Each cloud has two models, the emulator and the simulator's. One job goes through both."""

import asyncio
import time

import pytest

from poolkeeper.api.job import JobSpec
from poolkeeper.api.pool import PoolSpec
from poolkeeper.sandbox.sandbox import open_sandbox
from poolkeeper.simulation.run import simulate
from poolkeeper.simulation.scenario import Assumptions, Scenario, Site, Workload
from poolkeeper.simulation.trace import Trace
from tests.support.cluster import JOB, Namespace, eventually, pool_spec
from tests.support.operator import Operator

pytestmark = pytest.mark.long

# Slow enough that a busy machine's delays are small beside a task.
SPEEDUP = 150
TASKS, TASK_SECONDS, BOOT_SECONDS = 16, 2400, 240
# A node-second of the emulator's time costs 1.
POOL_FIELDS = {"maxNodes": 2, "prices": {"spot": 3600 * SPEEDUP, "dedicated": 7200 * SPEEDUP}}


class Meter:
    """Counts the emulator's VMs many times a second."""

    def __init__(self, live_vms):
        self.live_vms, self.boots, self.node_seconds = live_vms, set(), 0.0

    async def run(self):
        while True:
            began, vms = time.monotonic(), self.live_vms()
            self.boots.update(vms)
            await asyncio.sleep(0.02)
            self.node_seconds += len(vms) * (time.monotonic() - began) * SPEEDUP


def azure_vms(emulator):
    return [name for pool in emulator.pools.values() for name in pool.nodes]


def simulated(backend):
    """The tasks that succeeded, the boots and the node-seconds."""
    site = Site(PoolSpec.model_validate(pool_spec(backend, **POOL_FIELDS)), Trace(300, (9,)))
    job = Workload("job", JobSpec(pool="pool", command=["true"], count=TASKS), [TASK_SECONDS] * TASKS)
    report = simulate(Scenario({"pool": site}, [job], Assumptions(boot=BOOT_SECONDS)))
    return report.succeeded, report.boots, report.spot_seconds


@pytest.mark.parametrize("backend", ["azure", "google"])
async def test_the_emulator_and_the_simulator_agree_on_tasks_boots_and_the_bill(backend, tmp_path):
    succeeded, boots, node_seconds = await asyncio.to_thread(simulated, backend)
    async with open_sandbox(tmp_path, speedup=SPEEDUP) as sandbox:
        emulator, operator = getattr(sandbox, backend), Operator(sandbox)
        emulator.behaviour.run_commands = False
        emulator.behaviour.task_seconds = TASK_SECONDS / SPEEDUP
        emulator.behaviour.boot_seconds = BOOT_SECONDS
        meter = Meter(lambda: azure_vms(emulator) if backend == "azure" else emulator.vm_paths)
        metering = asyncio.create_task(meter.run())
        try:
            await operator.start()
            kube = await Namespace(sandbox, "models").open()
            await kube.pool(backend, **POOL_FIELDS)
            await kube.job(count=TASKS)
            status = await kube.succeeded(patience=180)
            await eventually(lambda: not meter.live_vms())
            assert (status["succeeded"], len(meter.boots)) == (succeeded, boots)
            assert meter.node_seconds == pytest.approx(node_seconds, rel=0.15)
            bill = pytest.approx(meter.node_seconds, rel=0.05)
            await kube.until(JOB, "job", lambda status: status["usage"]["cost"] == bill)
        finally:
            metering.cancel()
            await operator.stop()
