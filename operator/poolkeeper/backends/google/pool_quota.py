"""One pool's use of its project's quota."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.backends.google import costs, waves
from poolkeeper.backends.google.budget import packing_of
from poolkeeper.backends.google.job_waves import JobWaves
from poolkeeper.backends.google.order import google_of, tasks_per_vm
from poolkeeper.backends.google.provider_state import VmClass, Wave, WaveSettings
from poolkeeper.backends.google.quota import Amounts, PoolQuotaUsage, ProjectQuota
from poolkeeper.backends.google.wave_state import WaveState
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef, JobSnapshot
from poolkeeper.planning.pace import Pace

# Another pool's job keeps its place in the line for a quota for this many polls.
_PLACE_IN_LINE_POLLS = 3


class _VmShape(NamedTuple):
    """The properties in which the VMs of one pool can differ in the quota that they take."""

    vm_class: VmClass
    scratch_bytes: int


_NO_SCRATCH = {vm_class: _VmShape(vm_class, 0) for vm_class in VmClass}


class PoolQuota:
    """Limits a pool's new waves to the free quota, and shows the project's other pools what this pool takes."""

    def __init__(self, pool: Pool, pace: Pace) -> None:
        self._pool = pool
        self._pace = pace
        self._usage = PoolQuotaUsage(google_of(pool.spec).region, pool.namespace)
        self.region = ProjectQuota().region(self._usage.region)
        # Why the last plan left a job without a wave.
        self.waits: dict[JobRef, Cause] = {}
        self._costs: dict[_VmShape, Amounts] = {}
        self._costs_cache_key: object = None
        self._count_cache_key: object = None

    def join(self, project: ProjectQuota) -> None:
        self.leave()
        self.region = project.region(self._usage.region)
        self.region.usages.append(self._usage)

    def leave(self) -> None:
        if self._usage in self.region.usages:
            self.region.usages.remove(self._usage)

    def _cost(self, shape: _VmShape) -> Amounts:
        pool = self._pool
        google = google_of(self._pool.spec)
        cache_key = (google, pool.node, self.region.limits)
        if self._costs_cache_key != cache_key:
            self._costs = {}
            self._costs_cache_key = cache_key
        if shape not in self._costs:
            cost = costs.vm_cost(google, pool.node, shape.scratch_bytes)
            self._costs[shape] = self.region.charged(cost, shape.vm_class is VmClass.SPOT, google.quota_limits)
        return self._costs[shape]

    def _shape(self, wave: Wave, terms: WaveSettings) -> _VmShape:
        return _VmShape(wave.vm_class, (terms.disk or 0) * tasks_per_vm(packing_of(self._pool), terms.request, wave))

    def count(self, jobs: Sequence[JobWaves], only_seen: bool = False) -> None:
        """Record the quota that the open waves take. With `only_seen`, skip waves that Google has never shown."""
        usage = self._usage
        nodes_up = {state: state.nodes_up for job in jobs for state in job.states.values()}
        cache_key = (nodes_up, self._pool.spec, self._pool.node, self.region.limits)
        if cache_key == self._count_cache_key and not only_seen:
            return
        self._count_cache_key = None if only_seen else cache_key
        usage.reserved = Counter()
        usage.in_use = Counter()
        usage.waves = 0
        usage.oldest_wave = math.inf
        by_shape: dict[_VmShape, list[WaveState]] = {}
        for job in jobs:
            for state in job.states.values():
                if state.wave.seen or not only_seen:
                    shape = self._shape(state.wave, state.terms) if state.terms.disk else _NO_SCRATCH[state.vm_class]
                    by_shape.setdefault(shape, []).append(state)
        for shape, states in by_shape.items():
            cost = self._cost(shape)
            up = [state.nodes_up for state in states if state.nodes_up]
            self._reserve([state.wave for state in states], cost)
            usage.in_use[costs.PER_JOB] += len(up)
            _add(usage.in_use, cost, sum(up))

    def _reserve(self, similar_waves: Sequence[Wave], vm_cost: Amounts) -> None:
        usage = self._usage
        usage.waves += len(similar_waves)
        usage.oldest_wave = min(usage.oldest_wave, *[wave.created for wave in similar_waves])
        usage.reserved[costs.PER_JOB] += len(similar_waves)
        _add(usage.reserved, vm_cost, sum([wave.nodes for wave in similar_waves]))

    def begin_plan(self, jobs: Sequence[JobWaves], now: float) -> None:
        self.waits = {}
        self._usage.first_in_line = {}
        self._usage.planned_at = now
        self._usage.weight = self._pool.weight
        for job in jobs:
            for state in job.states.values():
                shortage = state.shortage
                if shortage and shortage.metric and shortage.limit is not None:
                    self.region.learn(shortage.metric, shortage.limit, shortage.time + self._pace.wave)

    @property
    def is_shared(self) -> bool:
        return any(usage.namespace != self._usage.namespace for usage in self.region.usages)

    def allowed(self, snapshot: JobSnapshot, vm_class: VmClass, now: float) -> int:
        """How many VMs the quota lets the job's next wave have. If none, record in `waits` why the job waits."""
        configured = google_of(self._pool.spec).quota_limits
        task = snapshot.task
        scratch_bytes = (task.disk or 0) * packing_of(self._pool).per_node(task.base_request)
        cost = self._cost(_VmShape(vm_class, scratch_bytes))
        since = now - _PLACE_IN_LINE_POLLS * self._pace.poll
        nodes, metric = self.region.headroom(cost, configured, now)
        if self.is_shared:
            within_share = self.region.headroom_within_share(self._usage, cost, configured, since, now)
            if within_share.nodes < math.floor(min(nodes, waves.MAX_VMS)):
                nodes, metric = within_share
        if awaited := self.region.metric_awaited_by_other_pool(self._usage, snapshot.rank, cost, since):
            nodes = 0
            metric = awaited
        if nodes < 1:
            cause = self.region.why_waiting(metric, cost, configured, now)
            self.waits[snapshot.job] = cause
            if cause.reason is Reason.WAITING_FOR_QUOTA:
                self._usage.first_in_line.setdefault(metric, snapshot.rank)
        return int(min(nodes, waves.MAX_VMS))

    def reserve(self, snapshot: JobSnapshot, wave: Wave) -> None:
        self._count_cache_key = None
        assert wave.terms
        self._reserve([wave], self._cost(self._shape(wave, wave.terms)))


def _add(total: Counter[str], cost: Amounts, nodes: int) -> None:
    for metric, amount in cost.items():
        total[metric] += int(amount * nodes)
