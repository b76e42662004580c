"""Shares a pool's VMs among its jobs, wave by wave."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from poolkeeper.api.pool_status import NodeCounts, PoolNodes
from poolkeeper.api.units import Resources
from poolkeeper.backends.google import newcomers, waves
from poolkeeper.backends.google.job_waves import JobWaves, WaveSize
from poolkeeper.backends.google.order import google_of
from poolkeeper.backends.google.provider_state import VmClass, Wave, WaveMachine
from poolkeeper.backends.google.shortages import Shortages
from poolkeeper.backends.google.wave_state import WaveState
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import Age, JobSnapshot, Urgency
from poolkeeper.planning.autoscaling import Target
from poolkeeper.planning.observation import Observation
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.packing import Packing, average_per_node
from poolkeeper.planning.run_times import TaskDuration, estimate, typical_seconds

# Towards the end waves get shorter, so that VMs finish together, but not so short that they mostly boot.
_SHORTEST_WAVE_BOOTS = 2
# The fraction of a wave for which its VMs may idle while they wait for the slowest task.
_MAX_IDLE_FRACTION = 0.05
# Tasks that an upstream job releases accumulate until they would keep a VM busy for this many boot times, or until they
# have waited for this fraction of the longest wave.
_BOOTS_WORTH_A_VM = 4
_MAX_ACCUMULATION_WAVES = 0.5
# Each Batch job takes one instance group of the region's quota.
_MOST_WAVES = 32

VmCounts = dict[VmClass, int]


class QuotaLimiter(Protocol):
    """What the budget needs of the project's quota. `PoolQuota` implements it."""

    @property
    def is_shared(self) -> bool:
        """Whether a pool of another namespace uses the project too."""

    def allowed(self, snapshot: JobSnapshot, vm_class: VmClass, now: float) -> int:
        """How many VMs the quota lets the job's next wave have."""

    def reserve(self, snapshot: JobSnapshot, wave: Wave) -> None: ...


class _QueuePosition(NamedTuple):
    """A sort key for jobs that want a wave. The older job goes first, unless one as urgent has waited a whole wave."""

    urgency: Urgency
    served_lately: bool
    age: Age


@dataclass(slots=True)
class _VmTally:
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
    """Decides which jobs get a new wave and which waves are cancelled, within the pool's target of nodes. No I/O."""

    def __init__(self, pool: Pool, pace: Pace, quota: QuotaLimiter) -> None:
        self._pool = pool
        self._pace = pace
        self._quota = quota
        self.shortages = Shortages(pace)
        # The node counts of the last observation. The object is reused until a count changes.
        self._nodes = PoolNodes()

    @property
    def _longest_wave(self) -> float:
        return google_of(self._pool.spec).wave_duration or self._pace.wave

    def describe(self, jobs: Sequence[JobWaves], now: float) -> Observation:
        """Count the pool's VMs, and what each job holds and wants, for the autoscaler."""
        observation = Observation(packing_of(self._pool), self._nodes, wave_seconds=self._longest_wave)
        spot = _VmTally()
        dedicated = _VmTally()
        for job in jobs:
            job.tasks_a_vm = observation.packing.per_node(job.snapshot.task.base_request)
            self._accumulate_tasks(job, observation.packing, now)
            if job.states:
                self._describe_job(observation, spot, dedicated, job, now)
        if ceiling := self.shortages.ceilings.get(VmClass.SPOT):
            observation.spot_missing += self._pool.status.target_nodes >= ceiling.nodes
        if not (spot.matches(self._nodes.spot) and dedicated.matches(self._nodes.dedicated)):
            self._nodes = PoolNodes(spot=spot.counts(), dedicated=dedicated.counts())
            observation.nodes = self._nodes
        return observation

    def _accumulate_tasks(self, job: JobWaves, packing: Packing, now: float) -> None:
        """Hold back tasks that an upstream job releases one by one, until they justify a boot or have waited long."""
        snapshot = job.snapshot
        if not (snapshot.awaits_more_tasks and snapshot.ready) or snapshot.spec.in_order:
            job.accumulating_since = None
            job.worthwhile_wave = None
            return
        if job.accumulating_since is None:
            job.accumulating_since = now
        duration = estimate(snapshot, now)
        slots_a_vm = max(1, min(packing.per_node(snapshot.task.base_request), snapshot.slots))
        rounds = 1
        if duration:
            worthwhile = min(_BOOTS_WORTH_A_VM * self._pace.boot_in(self._pool.status), self._longest_wave)
            rounds = math.ceil(worthwhile / duration.mean)
        vms = len(snapshot.ready) // (slots_a_vm * rounds)
        has_waited_long = now - job.accumulating_since >= _MAX_ACCUMULATION_WAVES * self._longest_wave
        # A task that another pool has given back has had its wait. A second would let that pool take it again.
        if has_waited_long or job.taken_before.intersect(snapshot.ready):
            vms = max(1, vms)
        slots = vms * slots_a_vm
        job.worthwhile_wave = WaveSize(slots, math.ceil(len(snapshot.ready) / max(1, slots)))

    def _describe_job(
        self, observation: Observation, spot: _VmTally, dedicated: _VmTally, job: JobWaves, now: float
    ) -> None:
        task = job.snapshot.task
        packing = observation.packing
        held = 0
        busy_by_request: dict[Resources, int] = {}
        for state in job.states.values():
            wave = state.wave
            request = state.terms.request
            counts = dedicated if wave.dedicated else spot
            counts.usable += state.nodes_up
            if state.nodes_missing and self._expects_vms(job, state, now):
                counts.booting += state.nodes_missing
            elif not wave.dedicated:
                observation.spot_missing += state.nodes_missing
            if state.nodes_idle:
                counts.idle += state.nodes_idle
            busy_by_request[request] = busy_by_request.get(request, 0) + state.busy_tasks
            held += wave.nodes
        for request, busy in busy_by_request.items():
            observation.booked = observation.booked.plus(request, busy)
        observation.slots_by_job[job.snapshot.job.uid] = job.slots_in_use
        observation.empty_slots_by_job[job.snapshot.job.uid] = max(0, held * job.tasks_a_vm - job.slots_in_use)
        cores = sum(state.wave.slots_in_use * state.terms.request.cores for state in job.states.values())
        observation.cores_by_job[job.snapshot.job.uid] = cores
        if job.snapshot.spec.finish_within and (seconds := typical_seconds(job.snapshot)):
            waves_kept = (state.wave for state in job.states.values() if not state.wave.cancelled)
            rounds = max((math.ceil(len(wave.unreported) / wave.parallelism) for wave in waves_kept), default=0)
            if rounds > 1:
                # The tasks that run now are taken to be half done.
                observation.seconds_queued[job.snapshot.job.uid] = (rounds - 0.5) * seconds
        # A wave's VMs take no other tasks, however idle they are.
        observation.nodes_by_job[job.snapshot.job.uid] = held + packing.nodes_for(task.base_request, job.slots_wanted)

    def _expects_vms(self, job: JobWaves, state: WaveState, now: float) -> bool:
        """Whether the wave's missing VMs count as booting. A spot VM requested during a shortage doesn't."""
        if state.wave.dedicated and state.shortage is None:
            return True
        is_short = state.vm_class is VmClass.SPOT and VmClass.SPOT in self.shortages.ceilings
        # A job with several pools would give up a VM that doesn't count as booting. So each of its waves is judged by
        # its own reports of a shortage, not by the pool's.
        if job.snapshot.planned and state.shortage is None and now - state.queued_at >= self._pace.reaction:
            is_short = False
        return not (is_short or self.shortages.is_starved(state, now))

    def plan(self, jobs: Sequence[JobWaves], target: Target, now: float) -> None:
        """Plan the waves that may start now, and give up those in the way. `jobs` are in rank order."""
        self.shortages.update(jobs, now)
        held = held_nodes(jobs)
        has_room = any(self._room(vm_class, held, target) > 0 for vm_class in held)
        if has_room:
            pending = [job for job in jobs if job.slots_wanted and not job.snapshot.stale]
            if pending:
                self._plan_waves(jobs, pending, held, target, now)
        newcomers.make_room(jobs)
        self._cancel_blocking_waves(jobs, held, target, now)
        for job in jobs:
            if job.has_waves:
                job.served_at = now

    def _plan_waves(
        self, jobs: Sequence[JobWaves], pending: list[JobWaves], held: VmCounts, target: Target, now: float
    ) -> None:
        """Plan waves for the jobs that want more slots, on dedicated VMs first, and add the VMs to `held`."""
        packing = packing_of(self._pool)
        longest = self._longest_wave
        durations = {job: duration for job in pending if (duration := estimate(job.snapshot, now))}
        seconds = self._wave_seconds(pending, durations, max(1, target.nodes))

        def queue_position(job: JobWaves) -> _QueuePosition:
            rank = job.snapshot.rank
            return _QueuePosition(rank.urgency, now - job.served_at <= longest, rank.age)

        pending.sort(key=queue_position)
        multi_pool_jobs = [job for job in pending if job.snapshot.planned]
        spot_order = pending
        if target.dedicated and VmClass.SPOT in self.shortages.ceilings:
            # While dedicated nodes stand in for spot, a spot wave may wait long. So the least urgent job gets it.
            spot_order = pending[::-1]
        for vm_class, order in ((VmClass.DEDICATED, pending), (VmClass.SPOT, spot_order)):
            # Each job first gets its fair slots. The VMs that are left then go to whoever wants them.
            limited = [job for job in order if math.isfinite(job.snapshot.fair_slots)]
            for job, is_first_turn in [*((job, True) for job in order), *((job, False) for job in limited)]:
                is_scarce = vm_class is VmClass.SPOT and vm_class in self.shortages.ceilings
                if is_scarce and self._is_shared and newcomers.is_behind_newcomer(job, jobs):
                    continue
                # A job with one pool leaves the VMs that the planner meant for jobs with several pools.
                reserved = 0
                if not job.snapshot.planned:
                    reserved = sum(max(0, _planned_room(other, vm_class, packing, 0)) for other in multi_pool_jobs)
                while job.slots_wanted and (room := self._room(vm_class, held, target)) > 0:
                    fair_nodes = _nodes_within_fair_slots(job, packing) if is_first_turn else room
                    if fair_nodes < 1:
                        break
                    allowed = self._quota.allowed(job.snapshot, vm_class, now)
                    nodes = int(min(room, fair_nodes, allowed, _planned_room(job, vm_class, packing, room - reserved)))
                    limits = self._limits_for_job(job, nodes, vm_class, seconds, durations.get(job), target)
                    if limits is None:
                        break
                    if allowed <= room or target.nodes >= self._pool.spec.node_limit or job.snapshot.is_held_by_quota:
                        limits = self._with_way_in(limits, job, jobs, durations.get(job), target)
                    wave = replace(waves.next_wave(job, packing, limits, now), machine=WaveMachine.of(self._pool))
                    if not job.snapshot.planned:
                        # With several pools a wave takes only its share, and the other tasks have waited just as long.
                        job.accumulating_since = None
                    job.add_to_plan(wave)
                    self._quota.reserve(job.snapshot, wave)
                    held[vm_class] += wave.nodes

    def _limits_for_job(
        self,
        job: JobWaves,
        nodes: int,
        vm_class: VmClass,
        seconds: float,
        duration: TaskDuration | None,
        target: Target,
    ) -> waves.WaveLimits | None:
        """The limits of the job's next wave, on at most `nodes` VMs. None if it can have no VM or no task."""
        if nodes < 1:
            return None
        planned = job.snapshot.planned
        if planned or self._is_shared:
            # Keep the waves small. If a wave gets only some of its VMs, those run its whole queue: it can hand neither
            # its tasks to another pool, nor its VMs to another owner.
            nodes = min(nodes, math.ceil(target.nodes / _MOST_WAVES))
        limits = self._wave_limits(nodes, vm_class, seconds, duration, target)
        if job.worthwhile_wave and duration is not None:
            rounds = min(job.worthwhile_wave.rounds, duration.rounds_in(self._longest_wave))
            limits = replace(limits, rounds=rounds)
        if planned and limits.rounds:
            limits = replace(limits, rounds=max(1, min(limits.rounds, planned.rounds)))
        max_tasks = int(min(limits.max_tasks, self._affordable(job, vm_class)))
        if max_tasks < 1:
            return None
        return replace(limits, max_tasks=max_tasks)

    @property
    def _is_shared(self) -> bool:
        return self._pool.recent_owners > 1 or self._quota.is_shared

    def _short_wave_seconds(self, nodes: int) -> float | None:
        """None if the pool keeps no short wave."""
        pool = self._pool
        if google_of(pool.spec).wave_duration or not (self._is_shared or pool.recent_owners):
            return None
        return newcomers.short_wave_seconds(self._pace.boot_in(pool.status), nodes, self._is_shared)

    def _with_way_in(
        self,
        limits: waves.WaveLimits,
        job: JobWaves,
        jobs: Sequence[JobWaves],
        duration: TaskDuration | None,
        target: Target,
    ) -> waves.WaveLimits:
        """Limit a wave that fills the pool. It becomes a short one on one VM, if a newcomer has no other way in."""
        if not (limits.rounds and duration) or google_of(self._pool.spec).wave_duration:
            return limits
        seconds = self._short_wave_seconds(target.nodes)
        if newcomers.is_guessed(job.snapshot):
            most_rounds = newcomers.MOST_ROUNDS_ON_A_GUESS if seconds is None else 1
            return replace(limits, rounds=min(limits.rounds, most_rounds))
        if seconds is None or limits.rounds <= duration.rounds_in(seconds) or newcomers.has_short_wave(jobs, seconds):
            return limits
        return replace(limits, nodes=1, rounds=duration.rounds_in(seconds))

    def _affordable(self, job: JobWaves, vm_class: VmClass) -> float:
        """How many more tasks `maxCost` lets the job put on VMs of this class.

        A wave takes several tasks for each slot, so limiting the number of dedicated VMs is not enough to keep the cap.
        """
        if vm_class is VmClass.SPOT or self._pool.spec.spot.fallback != "ForDeadlines":
            return math.inf
        held = sum(len(wave.unreported) for wave in job.open_and_planned if wave.dedicated)
        tasks = job.snapshot.affordable_dedicated - held
        if tasks >= len(job.ready):
            return math.inf
        # A VM's unfilled slots cost as much as tasks.
        tasks_per_vm = min(packing_of(self._pool).per_node(job.snapshot.task.base_request), job.snapshot.slots)
        return tasks - tasks % max(1, tasks_per_vm)

    def _cancel_blocking_waves(self, jobs: Sequence[JobWaves], held: VmCounts, target: Target, now: float) -> None:
        """Give up the waves that stand in the way of an edit or a fallback, where little or no work is lost."""
        dedicated_unused = target.dedicated > held[VmClass.DEDICATED]
        last_pending_rank = None
        if target.dedicated:
            last_pending_rank = next((job.snapshot.rank for job in reversed(jobs) if job.slots_wanted), None)
        for job in jobs:
            snapshot = job.snapshot
            if snapshot.stale or not job.checked_since_restart:
                # The job's waves may have begun to run since they were last read.
                continue
            if snapshot.is_at_cap:
                _cancel_waves_with_queued_tasks(job)
            if snapshot.to_cancel:
                _cancel_waves_of_cancelled_tasks(job)
            if snapshot.may_hand_back_tasks:
                self._cancel_excess_waves(job, now)
            if snapshot.planned and not snapshot.held:
                continue
            outranks_a_pending_job = last_pending_rank is not None and snapshot.rank < last_pending_rank
            wants_dedicated = dedicated_unused or outranks_a_pending_job
            if not (wants_dedicated or snapshot.held or job.slots_in_use > snapshot.max_running):
                continue
            for state in job.states.values():
                wave = state.wave
                has_begun = state.busy_tasks or wave.has_reported
                exceeds_max_running = job.slots_in_use > snapshot.max_running and not has_begun
                lacks_vms = self.shortages.is_starved(state, now) and not self.shortages.is_booting(state, now)
                lacks_half_its_spot = lacks_vms and not wave.dedicated and state.nodes_up <= state.nodes_missing
                held_before_creation = snapshot.held and not wave.seen
                if exceeds_max_running or (wants_dedicated and lacks_half_its_spot) or held_before_creation:
                    job.give_up(state)

    def _cancel_excess_waves(self, job: JobWaves, now: float) -> None:
        """Give up waves that run no task, newest first, while the job holds more than it may have in this pool."""
        snapshot = job.snapshot
        per_node = packing_of(self._pool).per_node(snapshot.task.base_request)
        states = [state for state in job.states.values() if not state.wave.cancelled]
        slots = sum(state.wave.slots_in_use for state in states)
        unreported = sum(len(state.wave.unreported) for state in states)
        if snapshot.planned:
            spot_slots = sum(state.wave.slots_in_use for state in states if not state.wave.dedicated)
            spot_excess = spot_slots - math.ceil(snapshot.planned.spot / per_node) * per_node
            has_cap = math.isfinite(snapshot.affordable)
            is_over_cap = has_cap and unreported > snapshot.planned.total * snapshot.planned.rounds
        else:
            spot_excess = 0
            is_over_cap = unreported > snapshot.max_running and not snapshot.affordable
        for state in reversed(states):
            wave = state.wave
            is_starved = self.shortages.is_starved(state, now)
            is_unwanted = slots > snapshot.max_running or (spot_excess > 0 and not wave.dedicated)
            is_idle = not state.busy_tasks and (is_starved or not wave.has_reported or state.nodes_missing)
            # Unless Google reports a shortage, the VMs are only slow to boot, and the next wave's would be as slow.
            has_no_vms = is_starved and (state.queued or state.shortage is not None)
            if is_idle and wave.unreported and (is_unwanted or (is_over_cap and has_no_vms)):
                job.give_up(state)
                slots -= wave.slots_in_use
                if not wave.dedicated:
                    spot_excess -= wave.slots_in_use

    def _wave_limits(
        self, nodes: int, vm_class: VmClass, seconds: float, duration: TaskDuration | None, target: Target
    ) -> waves.WaveLimits:
        max_tasks = google_of(self._pool.spec).max_wave_tasks
        if duration is None:
            return waves.WaveLimits(nodes, vm_class, None, max_tasks)
        rounds = duration.rounds_in(seconds)
        # A wave holds every VM until its slowest task ends. Where that would waste much, VMs go in separate waves.
        if duration.idle_seconds_after(rounds) > max(_MAX_IDLE_FRACTION * rounds * duration.mean, self._pace.reaction):
            nodes = min(nodes, math.ceil(target.nodes / _MOST_WAVES))
        return waves.WaveLimits(nodes, vm_class, rounds, max_tasks)

    def _room(self, vm_class: VmClass, held: VmCounts, target: Target) -> int:
        """How many more VMs of this class the pool may request."""
        limit = target.dedicated if vm_class is VmClass.DEDICATED else target.spot
        if ceiling := self.shortages.ceilings.get(vm_class):
            limit = min(limit, ceiling.nodes)
        return min(limit - held[vm_class], target.nodes - sum(held.values()))

    def _wave_seconds(self, jobs: Sequence[JobWaves], durations: dict[JobWaves, TaskDuration], nodes: int) -> float:
        """How long new waves should last: the remaining work divided among the nodes, within bounds."""
        packing = packing_of(self._pool)
        longest = self._longest_wave
        work = sum(
            job.snapshot.unfinished
            * (durations[job].mean if job in durations else longest)
            / average_per_node(packing.per_node(job.snapshot.task.base_request), job.snapshot.spec.parallelism or 0)
            for job in jobs
        )
        working_nodes: float = nodes
        if nodes >= self._pool.spec.node_limit and (short := self._short_wave_seconds(nodes)):
            # The VM on short waves spends some of its time between them. Its tasks would be left for one more wave.
            between = self._pace.boot_in(self._pool.status) + self._pace.reaction
            working_nodes -= between / (between + max([short, *(duration.mean for duration in durations.values())]))
        return min(longest, max(work / working_nodes, _SHORTEST_WAVE_BOOTS * self._pace.boot))


def _planned_room(job: JobWaves, vm_class: VmClass, packing: Packing, unplanned_room: int) -> int:
    """How many more VMs of this class a job may have. A job with several pools gets the VMs planned for it."""
    if (planned := job.snapshot.planned) is None:
        return unplanned_room
    if not job.slots_wanted:
        return 0
    slots = planned.dedicated if vm_class is VmClass.DEDICATED else planned.spot
    held = sum(wave.nodes for wave in job.open_and_planned if wave.vm_class is vm_class)
    return int(packing.nodes_for(job.snapshot.task.base_request, slots)) - held


def _nodes_within_fair_slots(job: JobWaves, packing: Packing) -> float:
    slots = job.snapshot.fair_slots - job.slots_in_use
    return slots if math.isinf(slots) else math.ceil(slots / packing.per_node(job.snapshot.task.base_request))


def _cancel_waves_with_queued_tasks(job: JobWaves) -> None:
    """A wave's queue can't be shortened, so a wave that would start more tasks is cancelled with its running tasks."""
    for state in job.states.values():
        if len(state.wave.unreported) > state.busy_tasks + state.undecided_tasks:
            job.give_up(state)


def _cancel_waves_of_cancelled_tasks(job: JobWaves) -> None:
    """Google can end only a whole wave. So a cancelled task ends once no other task of its wave is running."""
    snapshot = job.snapshot
    for state in job.states.values():
        tasks = state.wave.unreported
        running_cancelled = sum(index in snapshot.running for index in tasks & snapshot.to_cancel)
        if tasks.intersect(snapshot.to_cancel) and (
            tasks <= snapshot.to_cancel or state.busy_tasks <= running_cancelled
        ):
            job.give_up(state)


def held_nodes(jobs: Sequence[JobWaves]) -> VmCounts:
    """Count the VMs of the open waves. A wave holds all its VMs until it ends, since Google may keep them that long."""
    held = {VmClass.DEDICATED: 0, VmClass.SPOT: 0}
    for job in jobs:
        for state in job.states.values():
            held[state.vm_class] += state.wave.nodes
    return held
