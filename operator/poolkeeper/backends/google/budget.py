"""Shares a pool's VMs among its jobs, wave by wave."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from poolkeeper.api.pool_status import NodeCounts, PoolNodes
from poolkeeper.api.units import Resources
from poolkeeper.backends.google import waves
from poolkeeper.backends.google.job_waves import Gathered, JobWaves
from poolkeeper.backends.google.order import google_of
from poolkeeper.backends.google.provider_state import VmClass, Wave
from poolkeeper.backends.google.shortages import Shortages
from poolkeeper.backends.google.wave_state import WaveState
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import Age, JobSnapshot, Urgency
from poolkeeper.planning.autoscaling import Target
from poolkeeper.planning.observation import Observation
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.packing import Packing
from poolkeeper.planning.run_times import TaskDuration, estimate

# Towards the end waves get shorter, so that VMs finish together, but not so short that they mostly boot.
_SHORTEST_WAVE_BOOTS = 2
_IDLE_SHARE = 0.05
# Released tasks are gathered until they would keep a VM busy for so many boot times, or for this share of a wave.
_BOOTS_WORTH_A_VM = 4
_SHARE_OF_A_WAVE_TO_GATHER = 0.5
# Each Batch job takes one instance group of the region's quota.
_MOST_WAVES = 32

VmCounts = dict[VmClass, int]


class Allowance(Protocol):
    def allowed(self, snapshot: JobSnapshot, vm_class: VmClass, now: float) -> int:
        """How many VMs the quota lets the job's next wave have."""

    def reserve(self, snapshot: JobSnapshot, wave: Wave) -> None: ...


class _Turn(NamedTuple):
    """Lower goes first: the older job, unless another as urgent has waited out a whole wave."""

    urgency: Urgency
    served_lately: bool
    age: Age


@dataclass(slots=True)
class _Vms:
    usable: int = 0
    booting: int = 0
    idle: int = 0

    def matches(self, counts: NodeCounts) -> bool:
        return (self.usable, self.booting, self.idle) == (counts.usable, counts.booting, counts.idle)

    def counts(self) -> NodeCounts:
        return NodeCounts(usable=self.usable, booting=self.booting, idle=self.idle)


def packing_of(pool: Pool) -> Packing:
    return Packing(pool.node, max_tasks=waves.MAX_TASKS_A_VM)


class Budget:
    def __init__(self, pool: Pool, pace: Pace, quota: Allowance) -> None:
        self._pool, self._pace, self._quota = pool, pace, quota
        self.shortages = Shortages(pace)
        # As last described. They are kept until a count changes.
        self._nodes = PoolNodes()

    @property
    def _longest_wave(self) -> float:
        return google_of(self._pool.spec).wave_duration or self._pace.wave

    def describe(self, jobs: Sequence[JobWaves], now: float) -> Observation:
        seen = Observation(packing_of(self._pool), self._nodes, wave_seconds=self._longest_wave)
        spot, dedicated = _Vms(), _Vms()
        for job in jobs:
            self._gather(job, seen.packing, now)
            if job.states:
                self._describe_job(seen, spot, dedicated, job, now)
        if ceiling := self.shortages.ceilings.get(VmClass.SPOT):
            seen.spot_missing += self._pool.status.target_nodes >= ceiling.nodes
        if not (spot.matches(self._nodes.spot) and dedicated.matches(self._nodes.dedicated)):
            seen.nodes = self._nodes = PoolNodes(spot=spot.counts(), dedicated=dedicated.counts())
        return seen

    def _gather(self, job: JobWaves, packing: Packing, now: float) -> None:
        """Tasks that an upstream job releases one by one wait until they are worth a VM's boot, or have waited long."""
        snapshot = job.snapshot
        if not (snapshot.awaits_more_tasks and snapshot.ready) or snapshot.spec.in_order:
            job.gathering_since = job.gathered = None
            return
        if job.gathering_since is None:
            job.gathering_since = now
        duration = estimate(snapshot, now)
        slots_a_vm = max(1, min(packing.per_node(snapshot.task.base_request), snapshot.slots))
        rounds = 1
        if duration:
            worthwhile = min(_BOOTS_WORTH_A_VM * self._pace.boot_in(self._pool.status), self._longest_wave)
            rounds = math.ceil(worthwhile / duration.mean)
        vms = len(snapshot.ready) // (slots_a_vm * rounds)
        if now - job.gathering_since >= _SHARE_OF_A_WAVE_TO_GATHER * self._longest_wave:
            vms = max(1, vms)
        job.gathered = Gathered(vms * slots_a_vm, math.ceil(len(snapshot.ready) / max(1, vms * slots_a_vm)))

    def _describe_job(self, seen: Observation, spot: _Vms, dedicated: _Vms, job: JobWaves, now: float) -> None:
        task, packing, held = job.snapshot.task, seen.packing, 0
        busy_by_request: dict[Resources, int] = {}
        for state in job.states.values():
            wave, request = state.wave, state.terms.request
            booting = state.nodes_missing if state.nodes_missing and self._gets_its_vms(job, state, now) else 0
            counts = dedicated if wave.dedicated else spot
            counts.usable += state.nodes_up
            if booting:
                counts.booting += booting
            elif not wave.dedicated:
                seen.spot_missing += state.nodes_missing
            if state.nodes_idle:
                counts.idle += state.nodes_idle
            busy_by_request[request] = busy_by_request.get(request, 0) + state.busy_tasks
            held += wave.nodes
        for request, busy in busy_by_request.items():
            seen.booked = seen.booked.plus(request, busy)
        seen.slots_by_job[job.snapshot.job.uid] = job.slots_in_use
        # A wave's VMs take no other tasks, however idle they are.
        seen.nodes_by_job[job.snapshot.job.uid] = held + packing.nodes_for(task.base_request, job.slots_wanted)

    def _gets_its_vms(self, job: JobWaves, state: WaveState, now: float) -> bool:
        """A spot VM that is asked for during a shortage doesn't count as booting."""
        if state.wave.dedicated and state.shortage is None:
            return True
        is_short = state.vm_class is VmClass.SPOT and VmClass.SPOT in self.shortages.ceilings
        # A job with several pools would give up a VM that doesn't count, so there a wave goes by its own reports.
        if job.snapshot.planned and state.shortage is None and now - state.queued_at >= self._pace.reaction:
            is_short = False
        return not (is_short or self.shortages.is_starved(state, now))

    def plan(self, jobs: Sequence[JobWaves], target: Target, now: float) -> None:
        """Plan the waves that may start now, and give up those in the way. `jobs` are in rank order."""
        self.shortages.update(jobs, now)
        held = held_nodes(jobs)
        has_room = any(self._room(vm_class, held, target) > 0 for vm_class in held)
        if has_room and (hungry := [job for job in jobs if job.slots_wanted and not job.snapshot.stale]):
            self._plan_waves(hungry, held, target, now)
        self._make_way(jobs, held, target, now)
        for job in jobs:
            if job.has_waves:
                job.served_at = now

    def _plan_waves(self, hungry: list[JobWaves], held: VmCounts, target: Target, now: float) -> None:
        packing, longest = packing_of(self._pool), self._longest_wave
        durations = {job: duration for job in hungry if (duration := estimate(job.snapshot, now))}
        seconds = self._wave_seconds(hungry, durations, max(1, target.nodes))
        hungry.sort(
            key=lambda job: _Turn(job.snapshot.rank.urgency, now - job.served_at <= longest, job.snapshot.rank.age)
        )
        with_plans = [job for job in hungry if job.snapshot.planned]
        # While dedicated nodes stand in, a spot wave may wait for long. That falls to the least urgent job.
        spot_order = hungry[::-1] if target.dedicated and VmClass.SPOT in self.shortages.ceilings else hungry
        for vm_class, order in ((VmClass.DEDICATED, hungry), (VmClass.SPOT, spot_order)):
            for job in order:
                others = () if job.snapshot.planned else with_plans
                reserved = sum(max(0, _planned_room(each, vm_class, packing, 0)) for each in others)
                while job.slots_wanted and (room := self._room(vm_class, held, target)) > 0:
                    if (nodes := min(room, self._quota.allowed(job.snapshot, vm_class, now))) < 1:
                        break
                    if (nodes := min(nodes, _planned_room(job, vm_class, packing, room - reserved))) < 1:
                        break
                    if job.snapshot.planned:
                        # A wave that has lost only some VMs can't hand their tasks to another pool.
                        nodes = min(nodes, math.ceil(target.nodes / _MOST_WAVES))
                    limits = self._wave_limits(nodes, vm_class, seconds, durations.get(job), target)
                    if job.snapshot.planned and limits.rounds:
                        limits = replace(limits, rounds=max(1, min(limits.rounds, job.snapshot.planned.rounds)))
                    limits = replace(limits, max_tasks=int(min(limits.max_tasks, self._affordable(job, vm_class))))
                    if limits.max_tasks < 1:
                        break
                    if job.gathered and job in durations:
                        limits = replace(limits, rounds=min(job.gathered.rounds, durations[job].rounds_in(longest)))
                    wave = waves.next_wave(job, packing, limits, now)
                    job.gathering_since = None
                    job.add_to_plan(wave)
                    self._quota.reserve(job.snapshot, wave)
                    held[vm_class] += wave.nodes

    def _affordable(self, job: JobWaves, vm_class: VmClass) -> float:
        """A wave takes several tasks for each slot, so the number of dedicated VMs alone doesn't keep the cap."""
        if vm_class is VmClass.SPOT or self._pool.spec.spot.fallback != "ForDeadlines":
            return math.inf
        held = sum(len(wave.unreported) for wave in job.open_and_planned if wave.dedicated)
        tasks = job.snapshot.affordable_dedicated - held
        if tasks >= len(job.ready):
            return math.inf
        # A VM's unfilled slots cost as much as tasks.
        tasks_a_vm = min(packing_of(self._pool).per_node(job.snapshot.task.base_request), job.snapshot.slots)
        return tasks - tasks % max(1, tasks_a_vm)

    def _make_way(self, jobs: Sequence[JobWaves], held: VmCounts, target: Target, now: float) -> None:
        """Give up the waves that stand in the way of an edit or a fallback, where little or no work is lost."""
        dedicated_unused = target.dedicated > held[VmClass.DEDICATED]
        hungry = (job.snapshot.rank for job in reversed(jobs) if job.slots_wanted)
        last_hungry = next(hungry, None) if target.dedicated else None
        for job in jobs:
            snapshot = job.snapshot
            if snapshot.stale or not job.was_read:
                # Its waves may have begun to run since they were last read.
                continue
            if snapshot.is_at_cap:
                _stop_queues(job)
            if snapshot.spec.is_rationed:
                self._hand_back(job, now)
            if snapshot.planned and not snapshot.held:
                continue
            wants_dedicated = dedicated_unused or (last_hungry is not None and snapshot.rank < last_hungry)
            if not (wants_dedicated or snapshot.held or job.slots_in_use > snapshot.max_running):
                continue
            for state in job.states.values():
                wave = state.wave
                too_wide = job.slots_in_use > snapshot.max_running and not (state.busy_tasks or wave.has_reported)
                short = self.shortages.is_starved(state, now) and not self.shortages.is_booting(state, now)
                starved = short and not wave.dedicated and state.nodes_up <= state.nodes_missing
                if too_wide or (wants_dedicated and starved) or (snapshot.held and not wave.seen):
                    job.give_up(state)

    def _hand_back(self, job: JobWaves, now: float) -> None:
        """Give up waves that run nothing, as far as the job has more of them than it may have here."""
        snapshot, per_node = job.snapshot, packing_of(self._pool).per_node(job.snapshot.task.base_request)
        states = [state for state in job.states.values() if not state.wave.cancelled]
        slots = sum(state.wave.slots_in_use for state in states)
        over_cap = (
            sum(len(state.wave.unreported) for state in states) - snapshot.max_running if not snapshot.planned else 0
        )
        spot_slots = sum(state.wave.slots_in_use for state in states if not state.wave.dedicated)
        spot_excess = spot_slots - snapshot.planned.spot - per_node + 1 if snapshot.planned else 0
        for state in reversed(states):
            wave, is_starved = state.wave, self.shortages.is_starved(state, now)
            is_unwanted = slots > snapshot.max_running or (spot_excess > 0 and not wave.dedicated)
            is_idle = not state.busy_tasks and (is_starved or not wave.has_reported or state.nodes_missing)
            # With no word of a shortage its VMs are only slow to boot, and the next wave's would be as slow.
            has_no_vms = is_starved and (state.queued or state.shortage is not None)
            if (
                is_idle
                and wave.unreported
                and (is_unwanted or (over_cap > 0 and not snapshot.affordable and has_no_vms))
            ):
                job.give_up(state)
                slots -= wave.slots_in_use
                spot_excess -= 0 if wave.dedicated else wave.slots_in_use

    def _wave_limits(
        self, nodes: int, vm_class: VmClass, seconds: float, duration: TaskDuration | None, target: Target
    ) -> waves.WaveLimits:
        max_tasks = google_of(self._pool.spec).max_wave_tasks
        if duration is None:
            return waves.WaveLimits(nodes, vm_class, None, max_tasks)
        rounds = duration.rounds_in(seconds)
        # A wave holds every VM until its slowest task ends. Where that would waste much, VMs go in separate waves.
        if duration.straggling(rounds) > max(_IDLE_SHARE * rounds * duration.mean, self._pace.reaction):
            nodes = min(nodes, math.ceil(target.nodes / _MOST_WAVES))
        return waves.WaveLimits(nodes, vm_class, rounds, max_tasks)

    def _room(self, vm_class: VmClass, held: VmCounts, target: Target) -> int:
        limit = target.dedicated if vm_class is VmClass.DEDICATED else target.spot
        if ceiling := self.shortages.ceilings.get(vm_class):
            limit = min(limit, ceiling.nodes)
        return min(limit - held[vm_class], target.nodes - sum(held.values()))

    def _wave_seconds(self, jobs: Sequence[JobWaves], durations: dict[JobWaves, TaskDuration], nodes: int) -> float:
        packing, longest = packing_of(self._pool), self._longest_wave
        work = sum(
            job.snapshot.unfinished
            * (durations[job].mean if job in durations else longest)
            / packing.per_node(job.snapshot.task.base_request)
            for job in jobs
        )
        return min(longest, max(work / nodes, _SHORTEST_WAVE_BOOTS * self._pace.boot))


def _planned_room(job: JobWaves, vm_class: VmClass, packing: Packing, unplanned_room: int) -> int:
    """How many more VMs of this class a job may have. One with several pools gets those that were planned for it."""
    if (planned := job.snapshot.planned) is None:
        return unplanned_room
    if not job.slots_wanted:
        return 0
    slots = planned.dedicated if vm_class is VmClass.DEDICATED else planned.spot
    held = sum(wave.nodes for wave in job.open_and_planned if wave.vm_class is vm_class)
    return int(packing.nodes_for(job.snapshot.task.base_request, slots)) - held


def _stop_queues(job: JobWaves) -> None:
    """A wave's queue can't be shortened, so a wave that would start more tasks is ended with those that it runs."""
    for state in job.states.values():
        if len(state.wave.unreported) > state.busy_tasks + state.undecided_tasks:
            job.give_up(state)


def held_nodes(jobs: Sequence[JobWaves]) -> VmCounts:
    """An open wave holds all its VMs until it ends, since Google may keep them that long."""
    held = {VmClass.DEDICATED: 0, VmClass.SPOT: 0}
    for job in jobs:
        for state in job.states.values():
            held[state.vm_class] += state.wave.nodes
    return held
