"""The checks and clean-up that come before any job runs, even a local job."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError

from poolkeeper.client import Client, Problem, connect
from snakemake_executor_plugin_poolkeeper import internals, leftovers, runs
from snakemake_executor_plugin_poolkeeper.loop_thread import LoopThread
from snakemake_executor_plugin_poolkeeper.needs import Needs, needs_of
from snakemake_executor_plugin_poolkeeper.settings import ExecutorSettings
from snakemake_executor_plugin_poolkeeper.site import Site

# Seconds to wait for the operator to reconcile a pool that was just made or edited.
_POOL_TIMEOUT = 30.0
_POLL_INTERVAL = 0.25


def prepare(workflow: Any) -> Site | None:
    """Cancels what earlier runs have left, and looks up the pool. Returns None if no job needs a pool."""
    others = list(runs.other_runs())
    our_files = internals.files_of_workflow(workflow) if others else set()
    needs_pool = bool(internals.remote_jobs(workflow)) or internals.has_checkpoints(workflow)

    async def work() -> Site | None:
        await leftovers.cancel_recorded(others, our_files, workflow.executor_settings)
        return await _prepare_site(workflow) if needs_pool else None

    with contextlib.closing(LoopThread()) as thread:
        return thread.wait_for(work())


async def _prepare_site(workflow: Any) -> Site:
    settings: ExecutorSettings = workflow.executor_settings
    try:
        async with connect(settings.namespace, settings.context, settings.kubeconfig) as client:
            await leftovers.cancel_unrecorded(client)
            pool = await _wait_for_node_size(client, settings)
            may_create_secrets = await client.may_create_secrets()
    except Problem as problem:
        raise WorkflowError(f"can't look up pool {settings.pool}: {problem}") from None
    return Site.of(pool, settings.mount, workflow.storage_settings.assume_common_workdir, may_create_secrets)


async def _wait_for_node_size(client: Client, settings: ExecutorSettings) -> dict[str, Any]:
    """Returns the pool once its status has the size of a node, or as it is when the wait times out."""
    pool = await _pool(client, settings)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_POOL_TIMEOUT):
            while not _has_current_node_size(pool):
                await asyncio.sleep(_POLL_INTERVAL)
                pool = await _pool(client, settings)
    return pool


def _has_current_node_size(pool: dict[str, Any]) -> bool:
    status = pool.get("status", {})
    return "node" in status and status.get("observedGeneration") == pool["metadata"]["generation"]


async def _pool(client: Client, settings: ExecutorSettings) -> dict[str, Any]:
    pools = {pool["metadata"]["name"]: pool for pool in await client.pools()}
    if settings.pool not in pools:
        known = ", ".join(sorted(pools)) or "none"
        raise WorkflowError(f"there is no pool {settings.pool} in namespace {client.namespace}; it has {known}")
    return pools[settings.pool]


class ResourceCheck:
    """Refuses jobs that fit no node of the pool, and warns of resources that have no effect there."""

    def __init__(self, workflow: Any, site: Site) -> None:
        self._workflow = workflow
        self._site = site
        self._warned_of: set[str] = set()

    def check_planned_jobs(self) -> None:
        planned = []
        for job in self._distinct_jobs():
            if not internals.settle_known_resources(job, self._workflow):
                continue
            needs = needs_of(job, self._workflow, self._site)
            planned.append((job.name, needs))
            # With --keep-going, the user wants whatever can be made.
            if (excess := needs.excess_over(self._site)) and not self._workflow.execution_settings.keep_going:
                raise WorkflowError(
                    f"{job.name} {excess}. Choose a pool with larger nodes, or ask for less with --set-resources"
                )
        self.warn_of_unmapped(planned)
        internals.forget_resources(self._workflow)

    def _distinct_jobs(self) -> Iterator[Any]:
        """Yields the jobs to check. If all jobs of a rule need the same, only one is checked, so a fan-out is fast."""
        seen: set[tuple[str, Any]] = set()
        for job in internals.remote_jobs(self._workflow):
            if job.is_group():
                yield job
            elif (key := (job.name, job.container_img_url)) not in seen:
                if not internals.has_resource_functions(job, self._workflow):
                    seen.add(key)
                yield job

    def warn_of_unmapped(self, jobs: Iterable[tuple[str, Needs]]) -> None:
        """Warns once of each resource that has no effect, and names the first rule that has it."""
        found: dict[str, list[str]] = {}
        for rule, needs in jobs:
            if new := needs.unmapped - self._warned_of:
                self._warned_of |= new
                found.setdefault(rule, []).extend(sorted(new))
        for rule, names in found.items():
            internals.logger.warning(
                f"Resources that have no effect in pool {self._site.pool}: {', '.join(names)} (first in {rule})"
            )
