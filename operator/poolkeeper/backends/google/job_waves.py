"""One job's open waves in memory: its parsed provider state, and the task events that have yet to be reported."""

import math
from dataclasses import replace
from typing import NamedTuple

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.conditions import Cause
from poolkeeper.api.units import Resources
from poolkeeper.backends.google import names, provider_state
from poolkeeper.backends.google.provider_state import StoredWaves, Wave, WaveSettings
from poolkeeper.backends.google.wave_state import WaveState
from poolkeeper.backends.history import RunId
from poolkeeper.jobs.indexes import Tally
from poolkeeper.jobs.ledger import ProviderState
from poolkeeper.jobs.snapshot import Assignment, JobSnapshot
from poolkeeper.jobs.task_events import ProviderStateChanged, Refused, Returned, TaskEvent

# A job that has run a task fails after this many failed starts in a row. Any other job fails after one.
_MAX_FAILED_STARTS = 3


class _AssignedState(NamedTuple):
    parsed: StoredWaves
    stored: ProviderState


class WaveSize(NamedTuple):
    """The size of a wave: how many tasks run at once, and how many run one after another."""

    slots: int
    # Tasks for each slot.
    rounds: int


class JobWaves:
    """The open and planned waves of one job in one pool. Every change to the job's provider state goes through here."""

    def __init__(self, snapshot: JobSnapshot) -> None:
        self.snapshot = snapshot
        # By the wave's number.
        self.states: dict[int, WaveState] = {}
        # These two are stored in the provider state. See `StoredWaves`.
        self.failed_starts = 0
        self.vm_timeouts = Tally()
        self.has_started = snapshot.has_started
        # When the job was last seen with a wave.
        self.served_at = snapshot.rank.age.created
        # The waves of the plan that is being made, and the ready tasks that are in none of them. Planned waves open
        # once their tasks are assigned.
        self.planned: list[Wave] = []
        self.ready: AbstractBitMap = snapshot.ready
        # How many of the job's tasks fit on a VM. The budget sets it.
        self.tasks_a_vm = 1
        # `parallelism` was raised, and the job's waves don't have all of its slots yet.
        self._awaits_raised_slots = False
        # The slots of the open and the planned waves.
        self.slots_in_use = 0
        # Google has Batch jobs with the numbers below this. A restored ledger's `next_serial` may be lower.
        self.first_free_number = 0
        # Set while an upstream job releases this job's tasks one by one: since when ready tasks have accumulated, and
        # the size of the wave that they justify so far.
        self.accumulating_since: float | None = None
        self.worthwhile_wave: WaveSize | None = None
        # In a job with several pools: the tasks that were ready once, and that some pool has taken since.
        self.taken_before = BitMap()
        # False while the job has waves from before a restart that Google has not been asked about.
        self.checked_since_restart = not snapshot.submitted
        self.task_events: list[TaskEvent] = []
        self._provider_state: ProviderState = {}
        self._changed = False
        # The provider state of the last assignment. It comes back in the next snapshot, and then needs no parsing.
        self._assigned: _AssignedState | None = None

    def take_snapshot(self, snapshot: JobSnapshot) -> None:
        """Switch to a newer snapshot of the job, and forget the last plan."""
        if snapshot.planned and snapshot.awaits_more_tasks:
            self.taken_before |= self.snapshot.ready - snapshot.ready
        for wave in self.planned:
            self.slots_in_use -= wave.slots_in_use
        was_raised = (snapshot.spec.parallelism or math.inf) > (self.snapshot.spec.parallelism or math.inf)
        self._awaits_raised_slots = (self._awaits_raised_slots or was_raised) and self.slots_in_use < snapshot.slots
        self.snapshot = snapshot
        self.ready = snapshot.ready
        self.planned = []
        self.has_started |= snapshot.has_started

    def load(self, stored: ProviderState, node: Resources, now: float) -> None:
        """Take the open waves from the stored provider state. Raises `Problem` if that can't be read."""
        if stored == self._provider_state:
            return
        if self._assigned and self._assigned.stored == stored:
            parsed = self._assigned.parsed
        else:
            parsed = provider_state.decode(stored)
        self._assigned = None
        known = self.states
        self.states = {}
        for wave in parsed.waves:
            terms = wave.terms or WaveSettings.of(self.snapshot.task, wave.attempt - 1, node)
            state = known.get(wave.number) or WaveState(wave, terms, now)
            self.states[wave.number] = state
            if wave.terms is None:
                state.wave = replace(wave, terms=state.terms)
                self._changed = True
            else:
                state.wave = wave
            state.count_nodes()
        self.failed_starts = parsed.failed_starts
        self.vm_timeouts = parsed.silences
        self._provider_state = stored
        self.slots_in_use = sum(wave.slots_in_use for wave in (*parsed.waves, *self.planned))

    @property
    def has_waves(self) -> bool:
        return bool(self.states or self.planned)

    @property
    def open_and_planned(self) -> list[Wave]:
        return [*(state.wave for state in self.states.values()), *self.planned]

    @property
    def slots_wanted(self) -> int:
        if self.has_waves and (self.snapshot.spec.in_order or self._cannot_start):
            return 0
        wanted = min(self.snapshot.slots - self.slots_in_use, len(self.ready), self.affordable)
        may_wait_for_more = self.has_waves and not self.snapshot.planned and not self._awaits_raised_slots
        if may_wait_for_more and 0 < wanted < len(self.ready):
            wanted -= self._slots_short_of_a_vm(int(wanted))
        if self.worthwhile_wave:
            wanted = min(wanted, self.worthwhile_wave.slots - sum(wave.parallelism for wave in self.planned))
        return int(max(0, wanted))

    def _slots_short_of_a_vm(self, wanted: int) -> int:
        """Slots come free one by one as a wave ends. If each got a VM at once, the job would soon have one for each.

        So only the remainder of the job's slots may have a VM that isn't full.
        """
        per_node = self.tasks_a_vm
        has_partial_vm = any(wave.parallelism % per_node for wave in self.open_and_planned)
        remainder = 0 if has_partial_vm else self.snapshot.slots % per_node
        spare = wanted % per_node
        return spare - remainder if spare >= remainder else spare

    @property
    def affordable(self) -> float:
        """How many more tasks `maxCost` lets the current plan take."""
        return self.snapshot.affordable - (len(self.snapshot.ready) - len(self.ready))

    @property
    def _cannot_start(self) -> bool:
        if self.has_started or self.snapshot.succeeded:
            return self.failed_starts >= _MAX_FAILED_STARTS
        # Until a task has run, the likely cause of a failed start is the job itself.
        return self.failed_starts >= 1

    @property
    def next_number(self) -> int:
        return max(self.snapshot.next_serial, self.first_free_number) + len(self.planned)

    def digest_of(self, wave: Wave) -> str:
        return names.wave_digest(RunId.of(self.snapshot.job), wave.attempt, wave.indexes)

    def add_to_plan(self, wave: Wave) -> None:
        self.planned.append(wave)
        self.ready = self.ready - wave.indexes
        self.slots_in_use += wave.slots_in_use

    def to_create(self) -> list[WaveState]:
        if self.snapshot.over or self.snapshot.task.inputs is None:
            return []
        return [state for state in self.states.values() if not (state.wave.seen or state.wave.cancelled)]

    def to_cancel(self) -> list[WaveState]:
        return [state for state in self.states.values() if state.wave.cancelled and not state.stopping]

    def assignment(self) -> Assignment | None:
        """The assignment for this pass. One is made on every pass until Google has created or cancelled each wave."""
        if not (self.planned or self._changed or self.to_create() or self.to_cancel()):
            return None
        parsed = self._stored_waves_with(self.planned)
        self._assigned = _AssignedState(parsed, provider_state.encode(parsed))
        serials = self.next_number - self.snapshot.next_serial
        return Assignment(self.snapshot.job, self.snapshot.ready - self.ready, self._assigned.stored, serials)

    def _stored_waves_with(self, planned: list[Wave]) -> StoredWaves:
        return StoredWaves(
            [*(state.wave for state in self.states.values()), *planned], self.failed_starts, self.vm_timeouts
        )

    def take_task_events(self) -> list[TaskEvent]:
        """Take the pending events for one report, so that a result is never saved without its provider state."""
        task_events = self.task_events
        self.task_events = []
        if self._changed:
            self._provider_state = provider_state.encode(self._stored_waves_with([]))
            self._changed = False
            task_events.append(ProviderStateChanged(self._provider_state))
        return task_events

    def _change(self, state: WaveState, wave: Wave) -> None:
        self.slots_in_use += wave.slots_in_use - state.wave.slots_in_use
        state.wave = wave
        self._changed = True
        state.count_nodes()

    def mark_seen(self, state: WaveState) -> None:
        if not state.wave.seen:
            self._change(state, replace(state.wave, seen=True))

    def give_up(self, state: WaveState) -> None:
        """Mark the wave as cancelled. `JobRunner` then cancels its Batch job."""
        if not state.wave.cancelled:
            self._change(state, replace(state.wave, cancelled=True))

    def mark_reported(self, state: WaveState, indexes: AbstractBitMap) -> None:
        if indexes:
            self._change(state, replace(state.wave, unreported=state.wave.unreported - indexes))

    def add_vm_timeouts(self, index: int, times: int) -> int:
        self._changed = True
        return self.vm_timeouts.add(index, times)

    def close(self, state: WaveState) -> None:
        """Forget a wave. Its unreported tasks return to the job without spending a retry."""
        wave = self.states.pop(state.wave.number).wave
        self.slots_in_use -= wave.slots_in_use
        self._changed = True
        if wave.unreported:
            self.task_events.append(Returned(wave.unreported))
        if wave.has_reported:
            self.failed_starts = 0

    def close_unstarted(self, state: WaveState, cause: Cause) -> bool:
        """Close a wave that ran no task. True if that fails the job, which can't happen while another wave is open."""
        self.close(state)
        self.failed_starts = max(self.failed_starts, state.wave.after_failed_starts + 1)
        fails_job = self._cannot_start and not self.states
        if fails_job:
            self.task_events.append(Refused(cause))
        return fails_job
