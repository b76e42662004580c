"""Builds the scenarios that `poolkeeper simulate` compares, from its files and flags."""

import base64
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TypeVar

import click

from poolkeeper.api.job import JobSpec
from poolkeeper.api.pool import PoolSpec, Prices
from poolkeeper.cli.manifests import Manifests, read_text
from poolkeeper.cli.text import plural
from poolkeeper.formula import FormulaError, check
from poolkeeper.jobs.sheets import SheetOptions, read_sheet, refuse_ambiguity
from poolkeeper.simulation.run import CLOUDS, can_run
from poolkeeper.simulation.scenario import Assumptions, Scenario, Site, Workload, task_times
from poolkeeper.simulation.task_times import read_task_times, resampled
from poolkeeper.simulation.trace import parse_trace, synthetic_trace

T = TypeVar("T")
_CLOUD_PRICES = Prices(spot=0.3, dedicated=1)
_OWN_PRICES = Prices(spot=0, dedicated=0)
# Keeps the seeds of different pools' synthetic traces apart.
_SEEDS_PER_POOL = 1_000_003


@dataclass(frozen=True)
class SimulationOptions:
    """The values of the flags of `poolkeeper simulate`."""

    pool: str | None
    # These files are by the name of a pool and of a job. The key None holds the file for all that aren't named.
    traces: Mapping[str | None, Path]
    task_times: Mapping[str | None, Path]
    scale_trace: bool
    start: float
    seed: int
    runs: int
    formula: Sequence[Path]
    task_duration: float | None
    task_spread: float
    boot: float
    sample_lag: float
    restore_delay: float
    spot_price: float | None
    dedicated_price: float | None


class Comparison:
    """The pools and jobs to simulate. It builds a scenario for each policy in each of the `--runs`."""

    def __init__(self, manifests: Manifests, options: SimulationOptions) -> None:
        self.options = options
        self.assumptions = Assumptions(options.boot, options.sample_lag, options.restore_delay)
        self.pools = _choose_pools(manifests, options.pool)
        self.prices = {name: self._prices(pool) for name, pool in self.pools.items()}
        self._jobs = {name: job for name, job in manifests.jobs.items() if self.pools.keys() & job.pool_names}
        for name in sorted(manifests.jobs.keys() - self._jobs.keys()):
            click.echo(f"Job {name} runs in none of the simulated pools, and is left out.", err=True)
        self._leave_out_unknown_upstreams()
        self._counts = {name: _task_count(name, job, manifests) for name, job in self._jobs.items()}
        self._refuse_unequal_pairs()
        self._times = _read_each(options.task_times, "job", manifests.jobs, self._jobs, read_task_times)
        self._traces = _read_each(options.traces, "pool", manifests.pools, self.pools, parse_trace)
        if options.task_duration == 0:
            raise click.UsageError("--task-duration must be more than 0s")
        if self._times and options.task_duration:
            raise click.UsageError("choose --task-times or --task-duration")
        for name, trace in self._traces.items():
            max_nodes = self.pools[name].node_limit
            if options.scale_trace:
                self._traces[name] = trace.scaled_to(max_nodes)
            elif max(trace.nodes) < max_nodes and self.pools[name].on_spot:
                whose = f" of pool {name}" if len(self.pools) > 1 else ""
                warning = f"The trace{whose} never offers more than {max(trace.nodes)} of {max_nodes} nodes"
                click.echo(f"{warning}; see --scale-trace.", err=True)
        self._warn_of_task_times()

    def _leave_out_unknown_upstreams(self) -> None:
        for name, job in self._jobs.items():
            if unknown := [dependency.job for dependency in job.after if dependency.job not in self._jobs]:
                click.echo(f"Job {name} waits for {', '.join(unknown)}, which is taken to have finished.", err=True)
                known = [dependency for dependency in job.after if dependency.job in self._jobs]
                self._jobs[name] = job.model_copy(update={"after": known})
        try:
            TopologicalSorter({name: [each.job for each in job.after] for name, job in self._jobs.items()}).prepare()
        except CycleError as error:
            raise click.ClickException(f"these jobs wait for each other: {', '.join(error.args[1][1:])}") from None

    def _refuse_unequal_pairs(self) -> None:
        for name, job in self._jobs.items():
            for other in (dependency.job for dependency in job.after if dependency.when == "EachTask"):
                if self._counts[name] != self._counts[other]:
                    counts = f"job {name} has {self._counts[name]} tasks, but job {other} has {self._counts[other]}"
                    raise click.ClickException(f"{counts}. EachTask needs as many in both")

    def _warn_of_task_times(self) -> None:
        for name, times in self._times.items():
            if times.left_out:
                tasks = f"{times.left_out} {plural('task', times.left_out)}"
                click.echo(f"The task times for job {name} leave out {tasks} that never succeeded.", err=True)
            if times.timed_out:
                tasks = f"{times.timed_out} {plural('task', times.timed_out)}"
                warning = f"In the task times for job {name}, {tasks} timed out"
                click.echo(f"{warning}. Each counts with the time that it ran, so the estimate is too low.", err=True)
        for job in self.workloads(0):
            timeout = job.spec.task_timeout
            if timeout and (too_long := sum(seconds > timeout for seconds in job.task_seconds)):
                warning = f"The taskTimeout of job {job.name} would end {too_long} of its tasks"
                click.echo(f"{warning}, but the simulation lets them finish.", err=True)

    def _prices(self, pool: PoolSpec) -> Prices:
        if not _is_rented(pool):
            return pool.prices or _OWN_PRICES
        stated = {"spot": self.options.spot_price, "dedicated": self.options.dedicated_price}
        overrides = {capacity: price for capacity, price in stated.items() if price is not None}
        is_free = pool.backend not in CLOUDS and not overrides
        return (pool.prices or (_OWN_PRICES if is_free else _CLOUD_PRICES)).model_copy(update=overrides)

    def trace_name(self, pool_name: str) -> str:
        traces = self.options.traces
        return str(traces.get(pool_name) or traces.get(None) or "synthetic")

    def workloads(self, run_index: int) -> list[Workload]:
        options = self.options
        found = []
        for name, job in self._jobs.items():
            count = self._counts[name]
            seed = (options.seed + run_index, name)
            mean = options.task_duration or job.expected_task_duration or 1800
            if real_times := self._times.get(name):
                times = resampled(real_times.seconds, count, seed)
            else:
                times = task_times(count, mean, options.task_spread, seed)
            found.append(Workload(name, job, times))
        return found

    def _sites(self, run_index: int) -> dict[str, Site]:
        """Each pool with its trace for one run.

        Traces of one period stay in step: all are cut to the shortest, and each run starts further into them.
        """
        options = self.options
        sites = {}
        period = min((trace.seconds for trace in self._traces.values()), default=0)
        for number, (name, pool) in enumerate(self.pools.items()):
            if given := self._traces.get(name):
                trace = given.part(0, max(period, given.gap)).starting_at(period * run_index / options.runs)
            else:
                trace = synthetic_trace(pool.node_limit, options.seed + run_index + number * _SEEDS_PER_POOL)
            # The user's own machines keep their place in a job's list unless they have prices.
            prices = pool.prices if self.prices[name] == _OWN_PRICES else self.prices[name]
            sites[name] = Site(pool.model_copy(update={"prices": prices}), trace.starting_at(options.start))
        return sites

    def variants(self, run_index: int) -> Iterator[tuple[str, Scenario]]:
        """Yields each scenario of one run with its label. The one with only dedicated nodes comes first."""
        scenario = Scenario(self._sites(run_index), self.workloads(run_index), self.assumptions).with_fitting_polls()
        uncapped = [replace(job, spec=job.spec.model_copy(update={"max_cost": None})) for job in scenario.jobs]
        yield "Dedicated", _with_policy(replace(scenario, jobs=uncapped), "Dedicated")
        policies = ["Never", "WhenShort"]
        if any(job.finish_within for job in self._jobs.values()):
            policies.append("ForDeadlines")
        for policy in policies:
            yield policy, _with_policy(scenario, policy)
        if len(self.pools) > 1:
            for name, site in scenario.sites.items():
                if all(name in job.spec.pool_names and can_run(site.pool, job) for job in scenario.jobs):
                    yield f"{name} alone", _with_policy(replace(scenario, sites={name: site}), policies[-1])
        yield from self._formulas(scenario)

    def _formulas(self, scenario: Scenario) -> Iterator[tuple[str, Scenario]]:
        pool, *others = self.pools.values()
        has_dependencies = any(job.spec.after for job in scenario.jobs)
        if pool.scaling.formula and not (others or has_dependencies):
            yield "scaling.formula", replace(scenario, formula=_checked("spec.scaling.formula", pool.scaling.formula))
        for path in self.options.formula:
            if others:
                raise click.ClickException("--formula needs an Azure pool; choose one with --pool")
            if has_dependencies:
                raise click.ClickException("--formula runs without an operator, so no job can wait for another")
            if not pool.azure:
                raise click.ClickException("--formula needs an Azure pool")
            yield str(path), replace(scenario, formula=_checked(str(path), read_text(path)))


def _is_rented(pool: PoolSpec) -> bool:
    return pool.backend in CLOUDS or pool.on_spot


def _choose_pools(manifests: Manifests, chosen: str | None) -> dict[str, PoolSpec]:
    """The pools to simulate: `chosen`, or else those of the jobs that rent nodes, and of the jobs linked to them."""
    named = {name for job in manifests.jobs.values() for name in job.pool_names}
    rented = [name for name, pool in manifests.pools.items() if name in named and _is_rented(pool)]
    if not rented:
        raise click.ClickException(
            "the files need an Azure or Google ElasticPool, or one with spot pods, and an ArrayJob that names it"
        )
    if chosen in rented:
        return {chosen: manifests.pools[chosen]}
    if chosen:
        raise click.ClickException(f"choose one of {', '.join(rented)} with --pool")
    jobs = _linked_jobs(manifests.jobs, rented)
    pools = {}
    # The longest list goes first, since it sets the order of the report.
    for job_name in sorted(jobs, key=lambda name: -len(jobs[name].pool_names)):
        for name in jobs[job_name].pool_names:
            if name not in manifests.pools:
                raise click.ClickException(f"job {job_name} names pool {name}; add that to the files")
            pools[name] = manifests.pools[name]
    return pools


def _linked_jobs(jobs: Mapping[str, JobSpec], pools: Collection[str]) -> dict[str, JobSpec]:
    """The jobs that name one of the pools, and those that a chain of `after` links to them, in either direction."""
    links = [{name, each.job} for name, job in jobs.items() for each in job.after if each.job in jobs]
    found = {name for name, job in jobs.items() if set(job.pool_names).intersection(pools)}
    while more := {name for link in links if link & found for name in link} - found:
        found |= more
    return {name: job for name, job in jobs.items() if name in found}


def _read_each(
    files: Mapping[str | None, Path],
    kind: str,
    known: Collection[str],
    used: Collection[str],
    parse: Callable[[str], T],
) -> dict[str, T]:
    """Parses the files, and returns the result for each name in `used` that has its own file or a default one."""
    parsed = {}
    for name, path in files.items():
        if name is not None and name not in known:
            raise click.ClickException(f"{name}={path}: the files have no {kind} {name}, only {', '.join(known)}")
        try:
            parsed[name] = parse(read_text(path))
        except ValueError as error:
            raise click.ClickException(f"{path}: {error}") from None
    by_name = {}
    for name in used:
        if name in parsed:
            by_name[name] = parsed[name]
        elif None in parsed:
            by_name[name] = parsed[None]
    return by_name


def _task_count(name: str, job: JobSpec, manifests: Manifests) -> int:
    if not (source := job.items_from):
        return job.stated_count
    key = source.config_map_key_ref
    body = manifests.config_maps.get(key.name, {})
    text, encoded = ((body.get(part) or {}).get(key.key) for part in ("data", "binaryData"))
    if text is None and encoded is None:
        raise click.ClickException(f"job {name} reads {key.key} of ConfigMap {key.name}; add that to the files")
    content = base64.b64decode(encoded) if encoded else str(text).encode()
    items = read_sheet(content, SheetOptions.of(source))
    refuse_ambiguity(items)
    return len(items.items)


def _with_policy(scenario: Scenario, policy: str) -> Scenario:
    """Applies a fallback mode, or Dedicated, to every pool. Among several pools, one without spot stays dedicated."""

    def changed(pool: PoolSpec) -> PoolSpec:
        scaling = pool.scaling.model_copy(update={"formula": None, "mode": "Active"})
        is_only_cloud_pool = len(scenario.sites) == 1 and pool.backend in CLOUDS
        on_spot = policy != "Dedicated" and (pool.on_spot or is_only_cloud_pool)
        max_dedicated = pool.node_limit if pool.spot.max_dedicated_nodes is None else pool.spot.max_dedicated_nodes
        spot = pool.spot.model_copy(
            update={"fallback": policy if on_spot else "Never", "max_dedicated_nodes": max_dedicated}
        )
        return pool.model_copy(
            update={"capacity": "Spot" if on_spot else "Dedicated", "spot": spot, "scaling": scaling}
        )

    return replace(scenario, sites={name: Site(changed(pool), trace) for name, (pool, trace) in scenario.sites.items()})


def _checked(source: str, formula: str) -> str:
    try:
        check(formula)
    except FormulaError as error:
        raise click.ClickException(f"{source}: {error}") from None
    return formula
