"""Runs one scenario: the operator's own loop and backend, over a cluster and a cloud in memory."""

import asyncio
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from poolkeeper.api import names
from poolkeeper.api.conditions import ConditionType, Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.pool_status import PoolNodes
from poolkeeper.api.units import Resources
from poolkeeper.backends.azure.pool_body import slots_per_node
from poolkeeper.backends.provider import Context
from poolkeeper.backends.registry import PROVIDERS
from poolkeeper.clock import Clock
from poolkeeper.controller.cluster import Data, Ref
from poolkeeper.controller.manager import Manager
from poolkeeper.controller.status_timer import WriteLimits
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.jobs.pool import Billing
from poolkeeper.planning.fallback import Timer
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.packing import Packing
from poolkeeper.settings import Settings
from poolkeeper.simulation import manifests
from poolkeeper.simulation.azure import AzureCloud
from poolkeeper.simulation.cloud import Cloud
from poolkeeper.simulation.cluster import MemoryCluster
from poolkeeper.simulation.google import GoogleCloud
from poolkeeper.simulation.own_machines import BilledByTry, OwnMachines
from poolkeeper.simulation.providers import ProviderByPool
from poolkeeper.simulation.scenario import TICK, Assumptions, Moment, Report, Scenario, Site, Workload
from poolkeeper.simulation.tasks import PoolScript, ScenarioTasks
from poolkeeper.simulation.virtual_time import VirtualClock, run_on_virtual_time

CLOUDS: dict[str, Callable[..., Cloud]] = {"azure": AzureCloud, "google": GoogleCloud}
_MODELS: dict[Billing, Callable[..., Cloud]] = {Billing.SHARED_NODES: AzureCloud, Billing.OWN_NODES: GoogleCloud}
# A run is given up after this long with no task finishing.
PATIENCE = 7 * 86400
# Nodes that outstay the work and the pool's `scaleDownAfter` are paid for, up to this long.
_MAX_SECONDS_AFTER_WORK = 3600
# A job at its cap has stopped for good if it has asked for no node for this long.
_SECONDS_AT_CAP = 600
# Nobody watches the counts in a status, so they are written seldom.
_STATUS_SPACING = 3600
# No poll is skipped for this long, since a delay of a minute or two would show in a shorter run.
_EVERY_POLL_FOR = 2 * 3600
_NAMESPACE = "simulation"
_FATAL = (Reason.INVALID_SPEC, Reason.INVALID_RULE, Reason.INVALID_FORMULA, Reason.INTERNAL_ERROR)


class _OperatorRunner:
    """Runs a scenario's jobs through the real operator, on an in-memory cluster."""

    def __init__(self, scenario: Scenario, clouds: Mapping[str, Cloud], clock: Clock) -> None:
        self._cluster = MemoryCluster(clock)
        self._cluster.secrets[_NAMESPACE, manifests.SECRET] = Data({}, {})
        self._clouds = clouds
        self._quiet_poll = scenario.quiet_poll
        self._last_polled: dict[str, object] = {}
        # The operator has to learn the scenario's boot time.
        pace = Pace(poll=scenario.poll)
        if self._quiet_poll:
            # `wake_pools` comes before the loops' own timers.
            pace = replace(pace, quiet_poll=self._quiet_poll + TICK)
        context = Context(Settings.model_construct(), pace, clock)
        providers = dict.fromkeys(CLOUDS, ProviderByPool(clouds))
        self._manager = Manager(self._cluster, context, providers, WriteLimits(_STATUS_SPACING, keeps_records=False))
        self._pools = {
            name: self._cluster.create(names.POOL_KIND, _NAMESPACE, name, manifests.pool(site.pool, number))
            for number, (name, site) in enumerate(scenario.sites.items())
        }
        self._jobs: dict[str, Ref] = {}
        self._upstreams: dict[str, list[str]] = {}
        self._blocked = Timer()
        self._cluster.watch(self._manager)

    def submit(self, job: Workload) -> str:
        spec = manifests.job(job, self._pools)
        self._jobs[job.name] = self._cluster.create(names.JOB_KIND, _NAMESPACE, job.name, spec)
        self._upstreams[job.name] = [dependency.job for dependency in spec.after]
        return self._jobs[job.name].uid

    def wake_pools(self, seconds: float) -> None:
        """Wake the pools whose nodes have changed. The quiet ones wake together, so that they can share a plan."""
        if not self._quiet_poll:
            return
        interval = TICK if seconds < _EVERY_POLL_FOR else self._quiet_poll
        for name, cloud in self._clouds.items():
            state = (cloud.node_state(), round(seconds) // interval)
            if state != self._last_polled.get(name):
                self._last_polled[name] = state
                self._manager.wake_pool(_NAMESPACE, name)

    def is_idle(self, seconds: float) -> bool:
        """Whether every job has ended, or waits at its cap, or waits for a job that does."""
        unended = [name for name, job in self._jobs.items() if not self._has_ended(job)]
        are_blocked = bool(unended) and all(map(self._is_blocked, unended))
        return self._blocked.held(are_blocked, _SECONDS_AT_CAP, seconds) or not unended

    def _has_ended(self, job: Ref) -> bool:
        return "completionTime" in self._cluster.objects[job].get("status", {})

    def _is_blocked(self, name: str) -> bool:
        tracked = self._manager.known.get(self._jobs[name].uid)
        if not isinstance(tracked, TrackedJob) or tracked.job is None or tracked.job.submitted:
            return False
        admitted = tracked.conditions.get(ConditionType.ADMITTED)
        reason = admitted.reason if admitted else None
        if reason == Reason.WAITING_FOR_UPSTREAM:
            return any(map(self._is_blocked, self._upstreams[name]))
        return reason == Reason.MAX_COST_REACHED

    def moment(self, name: str, seconds: float, available: int) -> Moment:
        tracked = self._manager.known[self._pools[name].uid]
        assert isinstance(tracked, TrackedPool)
        ready = tracked.conditions.get(ConditionType.READY)
        if ready and ready.reason in _FATAL:
            raise Problem(Reason(ready.reason), ready.message)
        status = tracked.status
        nodes = tracked.status.nodes or PoolNodes()
        billed = (nodes.spot.billed, nodes.dedicated.billed)
        return Moment(seconds, status.supply, status.demand, *billed, nodes.spot.preempted, available)

    async def stop(self) -> None:
        await self._manager.stop()


class _FormulaRunner:
    """Runs a baseline: every task is submitted at once, and only an Azure formula scales the pool."""

    def __init__(self, scenario: Scenario, formula: str, clouds: Mapping[str, Cloud], work: ScenarioTasks) -> None:
        (site,) = scenario.sites.values()
        (cloud,) = clouds.values()
        pool = site.pool
        assert pool.azure and isinstance(cloud, AzureCloud)
        self._cloud = cloud
        self._work = work
        self._node = _node(pool)
        self._max_cores = pool.node_limit * self._node.cores
        slots = slots_per_node(pool.azure, self._node.cores)
        self._packing = Packing(self._node, slots)
        cloud.run_unmanaged(formula, slots)

    def submit(self, job: Workload) -> str:
        self._cloud.submit_unmanaged(
            job.name, len(job.task_seconds), self._packing.slots_for(job.spec.resources.request)
        )
        return job.name

    def wake_pools(self, seconds: float) -> None:
        pass

    def is_idle(self, seconds: float) -> bool:
        return not self._work.unfinished

    def moment(self, name: str, seconds: float, available: int) -> Moment:
        vms = self._cloud.vms
        now = self._cloud.now
        supply = sum(vm.ready_at <= now and not vm.leaving for vm in vms) * self._node.cores
        preempted = sum(vm.preempted_at is not None for vm in vms)
        dedicated = sum(vm.dedicated for vm in vms)
        demand = min(self._work.cores_wanted(), self._max_cores)
        return Moment(seconds, supply, demand, len(vms) - preempted - dedicated, dedicated, preempted, available)

    async def stop(self) -> None:
        pass


def _node(pool: PoolSpec) -> Resources:
    return PROVIDERS[pool.backend].node_size_from_spec(pool)


def can_run(pool: PoolSpec, job: Workload) -> bool:
    return job.spec.resources.request.fits(_node(pool))


def simulate(scenario: Scenario) -> Report:
    """Run a scenario to its end on virtual time. Raises `Problem` if a job fits in none of its pools."""
    for job in scenario.jobs:
        pools = [scenario.sites[name].pool for name in manifests.job(job, scenario.sites).pool_names]
        if not any(can_run(pool, job) for pool in pools):
            excess = job.spec.resources.request.excess_over(_node(pools[0]))
            raise Problem(Reason.EXCEEDS_NODE_SIZE, f"a task of job {job.name} can never fit: {excess}")
    return run_on_virtual_time(_run(scenario))


def _cloud(site: Site, assumptions: Assumptions, clock: Clock, script: PoolScript) -> Cloud:
    """Pick the cloud's model by how the backend says that it is billed. The user's own machines need no boot."""
    traits = PROVIDERS[site.pool.backend].traits(site.pool)
    if not (traits.boots or site.pool.on_spot):
        assumptions = replace(assumptions, boot=0)
    if traits.billing is Billing.TRIES:
        return OwnMachines(clock, BilledByTry(script, _node(site.pool)), site.trace, assumptions, script.report)
    return _MODELS[traits.billing](clock, script, site.trace, assumptions, script.report)


async def _run(scenario: Scenario) -> Report:
    clock = VirtualClock()
    sites = scenario.sites
    jobs = scenario.jobs
    report = Report({job.name: None for job in jobs}, pools={name: Report() for name in sites})
    report.deadlines = {job.name: job.arrival + job.spec.finish_within for job in jobs if job.spec.finish_within}
    work = ScenarioTasks(report, scenario.assumptions)
    clouds = {
        name: _cloud(site, scenario.assumptions, clock, PoolScript(work, report.pools[name]))
        for name, site in sites.items()
    }
    runner: _FormulaRunner | _OperatorRunner
    if scenario.formula:
        runner = _FormulaRunner(scenario, scenario.formula, clouds, work)
    else:
        runner = _OperatorRunner(scenario, clouds, clock)
    arrivals = sorted(jobs, key=lambda job: job.arrival)
    min_nodes = sum(site.pool.min_nodes for site in sites.values())
    patience = PATIENCE + max(job.arrival + 2 * max(job.task_seconds) for job in jobs)
    longest_idle = _MAX_SECONDS_AFTER_WORK + max(site.pool.scaling.scale_down_after or 0 for site in sites.values())
    try:
        while True:
            for cloud in clouds.values():
                cloud.tick()
            seconds = clock.steady()
            runner.wake_pools(seconds)
            while arrivals and arrivals[0].arrival <= seconds:
                job = arrivals.pop(0)
                work.add(runner.submit(job), job)
            for name, cloud in clouds.items():
                cloud.report.history.append(runner.moment(name, seconds, cloud.capacity))
            since_last_success = clock.now() - work.last_success
            if since_last_success > patience:
                break
            if not arrivals and runner.is_idle(seconds):
                billed = sum(vm.billed_since is not None for cloud in clouds.values() for vm in cloud.vms)
                if billed <= min_nodes or since_last_success > longest_idle:
                    break
            next_tick = (math.floor(seconds / TICK + 0.5) + 1) * TICK
            await asyncio.sleep(next_tick - seconds)
    finally:
        await runner.stop()
    for cloud in clouds.values():
        cloud.settle_bill()
    report.add_up_pools()
    return report


def lowest_cost(scenario: Scenario, deadline: float, nodes: int, spot_price: float, dedicated_price: float) -> float:
    """Return the cost of a schedule that knows the future, as a lower bound.

    That schedule uses all the spot there is before the deadline and dedicated nodes for the rest, with no boot and no
    lost work. The pools must be of one node size and price, and have `nodes` in all.
    """
    sites = scenario.sites.values()
    packing = Packing(_node(next(iter(sites)).pool))
    work = sum(sum(job.task_seconds) / packing.per_node(job.spec.resources.request) for job in scenario.jobs)
    ticks = range(0, int(deadline), int(TICK))
    spot = min(work, TICK * sum(min(nodes, sum(site.trace.at(tick) for site in sites)) for tick in ticks))
    return (spot * spot_price + (work - spot) * dedicated_price) / 3600
