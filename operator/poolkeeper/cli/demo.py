"""`make demo`: applies the examples to a sandbox, and checks what it reports against the cloud emulators."""

import asyncio
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiohttp
import click
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from poolkeeper.api.conditions import Problem
from poolkeeper.cli.interrupts import run_until_interrupted
from poolkeeper.sandbox.programs import SandboxError
from poolkeeper.sandbox.sandbox import Sandbox, open_sandbox

_TIMEOUT_SECONDS = 100.0
console = Console(highlight=False, markup=False)


class Demo:
    """Runs the examples in a sandbox and narrates them. Raises `SandboxError` if an expected step doesn't happen."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._started = time.monotonic()
        self._pools: dict[str, Any] = {}
        self._jobs: dict[str, Any] = {}

    async def kubectl(self, *arguments: str, quiet: bool = False) -> str:
        return await self._command("kubectl", *arguments, quiet=quiet)

    async def _command(self, *words: str, quiet: bool = False) -> str:
        if not quiet:
            console.print(f"\n$ {' '.join(words)}", style="bold")
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *words, env=os.environ | self._sandbox.env, stdout=pipe, stderr=pipe
        )
        output, errors = await asyncio.wait_for(process.communicate(), _TIMEOUT_SECONDS)
        if process.returncode:
            raise SandboxError(f"{' '.join(words[:2])} failed: {(errors or output).decode().strip()}")
        if not quiet:
            console.print((output or errors).decode().rstrip(), soft_wrap=True)
        return output.decode()

    def say(self, text: str) -> None:
        console.print(f"[{time.monotonic() - self._started:4.1f}s] {text}", soft_wrap=True)

    def confirm(self, statement: str, holds: object) -> None:
        if not holds:
            raise SandboxError(f"the demo expected this, and it didn't happen: {statement}")
        self.say(statement)

    async def until(self, what: str, happened: Callable[[], object]) -> None:
        while not happened():
            if time.monotonic() - self._started > _TIMEOUT_SECONDS:
                raise SandboxError(
                    f"gave up waiting for {what}:\n{await self.kubectl('get', 'poolkeeper', quiet=True)}"
                )
            await asyncio.sleep(0.05)

    def _pool(self, name: str, field: str) -> Any:
        return self._pools.get(name, {}).get(field, 0)

    def _job(self, name: str, field: str) -> Any:
        return self._jobs.get(name, {}).get(field, 0)

    async def _succeeds(self, name: str) -> None:
        await self.until(f"job {name}", lambda: self._job(name, "phase") in ("Succeeded", "Failed"))
        self.confirm(f"Job {name} succeeded: {self._job(name, 'total')} tasks", self._job(name, "phase") == "Succeeded")

    async def _watch(self, live: Live) -> None:
        session = self._sandbox.control_plane.session
        while True:
            for plural, statuses in (("elasticpools", self._pools), ("arrayjobs", self._jobs)):
                async with session.get(f"/apis/poolkeeper.dev/v1alpha1/{plural}") as response:
                    items = json.loads(await response.read())["items"]
                statuses |= {item["metadata"]["name"]: item.get("status", {}) for item in items}
            live.update(self._tables())
            await asyncio.sleep(0.2)

    def _tables(self) -> Group:
        pools = Table("POOL", "SUPPLY", "DEMAND", "QUEUED CORES", box=None)
        for name in self._pools:
            pools.add_row(name, *(f"{self._pool(name, field):g}" for field in ("supply", "demand", "queuedCores")))
        jobs = Table("JOB", "", "DONE", "RUNNING", "PREEMPTIONS", box=None)
        for name in self._jobs:
            done = self._job(name, "succeeded")
            total = self._job(name, "total")
            counts = (str(self._job(name, field)) for field in ("running", "preemptions"))
            jobs.add_row(name, ProgressBar(total or 1, done, width=30), f"{done}/{total}", *counts)
        return Group("", pools, "", jobs)

    async def _azure(self) -> None:
        azure = self._sandbox.azure
        await self.until("Azure tasks", lambda: self._job("align", "succeeded") and self._job("align", "running"))
        (pool,) = azure.pools.values()
        self.confirm(
            "Azure: the Batch pool has a preemption-aware formula", "$PreemptedNodeCount" in (pool.formula or "")
        )
        before = set(pool.nodes)
        self.say(f"Azure: preempting all {azure.preempt()} spot nodes")
        await self.until("new nodes", lambda: any(node.tasks for key, node in pool.nodes.items() if key not in before))
        self.say("Azure: the pool has recovered, and tasks run on new nodes")
        await self._succeeds("align")
        lost = self._job("align", "preemptions")
        self.confirm(f"Azure: {lost} tries were lost to preemption, and none cost a retry", lost)

    async def _google(self) -> None:
        for name, policy, max_tasks in (("render", "AS_SOON_AS_POSSIBLE", 8), ("migrate", "IN_ORDER", 1)):
            await self._succeeds(name)
            sent = [job.group for key, job in self._sandbox.google.jobs.items() if name in key]
            parallelism = max(group.parallelism for group in sent)
            policies = {group.SchedulingPolicy.Name(group.scheduling_policy) for group in sent}
            statement = f"Google: {name} went as {policy} with parallelism {parallelism}"
            budget = f", inside the pool's budget of {max_tasks} tasks" if max_tasks > 1 else ""
            self.confirm(statement + budget, policies == {policy} and parallelism <= max_tasks)

    async def _local(self) -> None:
        await self.until("the local pool to grow", lambda: self._pool("workstation", "supply") >= 6)
        self.say(f"Local: steps of one core have grown the pool to {self._pool('workstation', 'supply'):g} cores")
        await self._succeeds("checksum")
        await self.until("the local pool to shrink", lambda: self._pool("workstation", "supply") == 0)
        self.say("Local: the rules have shrunk the pool to 0 again")

    async def _show_metrics(self) -> None:
        await self.until("demand", lambda: any(self._job(name, "running") for name in ("align", "render")))
        async with aiohttp.ClientSession() as session, session.get(self._sandbox.metrics_url) as response:
            lines = (await response.text()).splitlines()
        shown = [line for line in lines if line.startswith(("poolkeeper_pool_supply", "poolkeeper_pool_demand"))]
        self.confirm("Metrics: supply and demand of all three pools\n  " + "\n  ".join(shown), len(shown) == 6)

    async def _inputs_to_results(self, example: Path) -> None:
        results = self._sandbox.folder / "results"
        await self.kubectl("apply", "-f", str(example / "pool.yaml"))
        await self._command("poolkeeper", "cp", str(example / "data"), "lab:reads")
        await self.kubectl("apply", "-k", str(example))
        await self._command("poolkeeper", "status", "qc", "--watch")
        await self._command("poolkeeper", "tasks", "qc")
        await self._command("poolkeeper", "cp", "lab:qc", str(results))
        samples = {path.stem for path in (example / "data").iterdir()}
        came_back = {path.stem for path in results.iterdir() if path.read_text().startswith("reads")}
        self.confirm(f"Data: results came back for all {len(samples)} samples", came_back == samples)

    async def run(self, examples: str) -> None:
        await self.kubectl("apply", "-f", examples)
        with Live(console=console, transient=True) as live:
            watch = asyncio.create_task(self._watch(live))
            try:
                await asyncio.gather(self._azure(), self._google(), self._local(), self._show_metrics())
            finally:
                watch.cancel()
        await self.kubectl("get", "elasticpools,arrayjobs")
        await self.kubectl("delete", "elasticpool", "genomics")
        self.confirm("Azure: the Batch pool went with its ElasticPool", not self._sandbox.azure.pools)
        await self._inputs_to_results(Path(examples, "reads"))
        console.print("\nThe API server and the SDKs were real. Both clouds were emulators.")


async def _demo(examples: str) -> None:
    with tempfile.TemporaryDirectory(prefix="poolkeeper-demo-") as folder:
        async with open_sandbox(Path(folder), console.print) as sandbox:
            operator = sandbox.operator()
            try:
                await sandbox.start_operator(operator)
                await Demo(sandbox).run(examples)
            finally:
                await operator.stop()


@click.command()
@click.argument("examples", type=click.Path(exists=True, file_okay=False))
def demo(examples: str) -> None:
    try:
        sys.exit(0 if run_until_interrupted(_demo(examples)) else 130)
    except Problem as problem:
        raise click.ClickException(str(problem)) from None


if __name__ == "__main__":
    demo()
