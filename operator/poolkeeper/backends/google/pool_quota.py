"""One pool's use of its project's quota."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.backends.google import costs, waves
from poolkeeper.backends.google.budget import packing_of
from poolkeeper.backends.google.job_waves import JobWaves
from poolkeeper.backends.google.order import google_of, tasks_a_vm
from poolkeeper.backends.google.provider_state import Terms, VmClass, Wave
from poolkeeper.backends.google.quota import Amounts, ProjectQuota, QuotaShare
from poolkeeper.backends.google.wave_state import WaveState
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef, JobSnapshot
from poolkeeper.planning.pace import Pace

# Another pool's job keeps its place in the line for a quota for this many polls.
_PROMISE_POLLS = 3


class _VmShape(NamedTuple):
    """All that makes one VM of a pool cost other quota than the next."""

    vm_class: VmClass
    scratch_bytes: int


_NO_SCRATCH = {vm_class: _VmShape(vm_class, 0) for vm_class in VmClass}


class PoolQuota:
    def __init__(self, pool: Pool, pace: Pace) -> None:
        self._pool, self._pace = pool, pace
        self._share = QuotaShare(google_of(pool.spec).region)
        self.region = ProjectQuota().region(self._share.region)
        # Why the last plan left a job without a wave.
        self.waits: dict[JobRef, Cause] = {}
        self._costs: dict[_VmShape, Amounts] = {}
        self._costs_hold_for: object = None
        self._count_holds_for: object = None

    def join(self, project: ProjectQuota) -> None:
        self.leave()
        self.region = project.region(self._share.region)
        self.region.shares.append(self._share)

    def leave(self) -> None:
        if self._share in self.region.shares:
            self.region.shares.remove(self._share)

    def _cost(self, shape: _VmShape) -> Amounts:
        pool, google = self._pool, google_of(self._pool.spec)
        if self._costs_hold_for != (basis := (google, pool.node, self.region.limits)):
            self._costs, self._costs_hold_for = {}, basis
        if shape not in self._costs:
            cost = costs.vm_cost(google, pool.node, shape.scratch_bytes)
            self._costs[shape] = self.region.charged(cost, shape.vm_class is VmClass.SPOT, google.quota_limits)
        return self._costs[shape]

    def _shape(self, wave: Wave, terms: Terms) -> _VmShape:
        return _VmShape(wave.vm_class, (terms.disk or 0) * tasks_a_vm(packing_of(self._pool), terms.request, wave))

    def count(self, jobs: Sequence[JobWaves], only_seen: bool = False) -> None:
        """Tell the project's other pools what the open waves take."""
        share = self._share
        nodes_up = {state: state.nodes_up for job in jobs for state in job.states.values()}
        basis = (nodes_up, self._pool.spec, self._pool.node, self.region.limits)
        if basis == self._count_holds_for and not only_seen:
            return
        self._count_holds_for = None if only_seen else basis
        share.reserved, share.in_use, share.waves, share.oldest_wave = Counter(), Counter(), 0, math.inf
        alike: dict[_VmShape, list[WaveState]] = {}
        for job in jobs:
            for state in job.states.values():
                if state.wave.seen or not only_seen:
                    shape = self._shape(state.wave, state.terms) if state.terms.disk else _NO_SCRATCH[state.vm_class]
                    alike.setdefault(shape, []).append(state)
        for shape, states in alike.items():
            cost, up = self._cost(shape), [state.nodes_up for state in states if state.nodes_up]
            self._reserve([state.wave for state in states], cost)
            share.in_use[costs.PER_JOB] += len(up)
            _add(share.in_use, cost, sum(up))

    def _reserve(self, alike: Sequence[Wave], vm_cost: Amounts) -> None:
        share = self._share
        share.waves += len(alike)
        share.oldest_wave = min(share.oldest_wave, *[wave.created for wave in alike])
        share.reserved[costs.PER_JOB] += len(alike)
        _add(share.reserved, vm_cost, sum([wave.nodes for wave in alike]))

    def begin_plan(self, jobs: Sequence[JobWaves], now: float) -> None:
        self.waits, self._share.first_in_line, self._share.planned_at = {}, {}, now
        for job in jobs:
            for state in job.states.values():
                if (shortage := state.shortage) and shortage.metric and shortage.limit is not None:
                    self.region.learn(shortage.metric, shortage.limit, shortage.time + self._pace.wave)

    def allowed(self, snapshot: JobSnapshot, vm_class: VmClass, now: float) -> int:
        given, task = google_of(self._pool.spec).quota_limits, snapshot.task
        cost = self._cost(_VmShape(vm_class, (task.disk or 0) * packing_of(self._pool).per_node(task.base_request)))
        nodes, metric = self.region.allowance(cost, given, now)
        if promised := self.region.is_promised(
            self._share, snapshot.rank, cost, now - _PROMISE_POLLS * self._pace.poll
        ):
            nodes, metric = 0, promised
        if nodes < 1:
            cause = self.waits[snapshot.job] = self.region.why_waiting(metric, cost, given, now)
            if cause.reason is Reason.WAITING_FOR_QUOTA:
                self._share.first_in_line.setdefault(metric, snapshot.rank)
        return int(min(nodes, waves.MAX_VMS))

    def reserve(self, snapshot: JobSnapshot, wave: Wave) -> None:
        self._count_holds_for = None
        self._reserve([wave], self._cost(self._shape(wave, Terms.of(snapshot.task, wave.attempt, self._pool.node))))


def _add(total: Counter[str], cost: Amounts, nodes: int) -> None:
    for metric, amount in cost.items():
        total[metric] += int(amount * nodes)
