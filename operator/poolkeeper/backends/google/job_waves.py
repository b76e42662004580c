"""One job's open waves and setbacks. It is the job's note, parsed, and what has yet to be reported with it."""

from dataclasses import replace
from typing import NamedTuple

from pyroaring import AbstractBitMap

from poolkeeper.api.conditions import Cause
from poolkeeper.api.units import Resources
from poolkeeper.backends.google import names, provider_state
from poolkeeper.backends.google.provider_state import StoredWaves, Terms, Wave
from poolkeeper.backends.google.wave_state import WaveState
from poolkeeper.backends.history import RunId
from poolkeeper.jobs.indexes import Tally
from poolkeeper.jobs.ledger import ProviderState
from poolkeeper.jobs.snapshot import Assignment, JobSnapshot
from poolkeeper.jobs.task_events import ProviderStateChanged, Refused, Returned, TaskEvent

_STARTS_OF_A_PROVEN_JOB = 3


class _AssignedState(NamedTuple):
    parsed: StoredWaves
    stored: ProviderState


class Gathered(NamedTuple):
    slots: int
    # Tasks for each slot.
    rounds: int


class JobWaves:
    def __init__(self, snapshot: JobSnapshot) -> None:
        self.snapshot = snapshot
        # By the wave's number.
        self.states: dict[int, WaveState] = {}
        self.failed_starts, self.silences = 0, Tally()
        self.has_started = snapshot.has_started
        # When it was last seen with a wave.
        self.served_at = snapshot.rank.age.created
        # Waves of the plan that is being made, and the tasks that they leave. They open once the claim is granted.
        self.planned: list[Wave] = []
        self.ready: AbstractBitMap = snapshot.ready
        # Of the open and the planned waves.
        self.slots_in_use = 0
        # Google has Batch jobs with the numbers below this. A restored ledger's `next_serial` may be lower.
        self.first_free_number = 0
        # While its tasks are released one by one: when it began to gather them, and the wave that they are worth.
        self.gathering_since: float | None = None
        self.gathered: Gathered | None = None
        # False while it has waves from before a restart that Google has not been asked about.
        self.was_read = not snapshot.submitted
        self.task_events: list[TaskEvent] = []
        self._provider_state: ProviderState = {}
        self._changed = False
        # The note of the last claim. It comes back with the next offer, and then needs no parsing.
        self._assigned: _AssignedState | None = None

    def take_snapshot(self, snapshot: JobSnapshot) -> None:
        """Also forgets the last plan."""
        for wave in self.planned:
            self.slots_in_use -= wave.slots_in_use
        self.snapshot, self.ready, self.planned = snapshot, snapshot.ready, []
        self.has_started |= snapshot.has_started

    def load(self, stored: ProviderState, node: Resources, now: float) -> None:
        """Raises `Problem` if the note can't be read."""
        if stored == self._provider_state:
            return
        assigned, known = self._assigned, self.states
        read = assigned.parsed if assigned and assigned.stored == stored else provider_state.decode(stored)
        self._assigned = None
        self.states = {}
        for wave in read.waves:
            terms = wave.terms or Terms.of(self.snapshot.task, wave.attempt - 1, node)
            state = self.states[wave.number] = known.get(wave.number) or WaveState(wave, terms, now)
            state.wave = wave if wave.terms else replace(wave, terms=state.terms)
            self._changed |= wave.terms is None
            state.count_nodes()
        self.failed_starts, self.silences, self._provider_state = read.failed_starts, read.silences, stored
        self.slots_in_use = sum(wave.slots_in_use for wave in (*read.waves, *self.planned))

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
        if self.gathered:
            wanted = min(wanted, self.gathered.slots - sum(wave.parallelism for wave in self.planned))
        return int(max(0, wanted))

    @property
    def affordable(self) -> float:
        """How many more tasks the plan may take."""
        return self.snapshot.affordable - (len(self.snapshot.ready) - len(self.ready))

    @property
    def _cannot_start(self) -> bool:
        """Until a task has run, the likely cause of a failed start is the job itself."""
        return self.failed_starts >= (_STARTS_OF_A_PROVEN_JOB if self.has_started or self.snapshot.succeeded else 1)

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
        """A wave is claimed again until Google has made or cancelled it."""
        if not (self.planned or self._changed or self.to_create() or self.to_cancel()):
            return None
        parsed = self._record_with(self.planned)
        self._assigned = _AssignedState(parsed, provider_state.encode(parsed))
        serials = self.next_number - self.snapshot.next_serial
        return Assignment(self.snapshot.job, self.snapshot.ready - self.ready, self._assigned.stored, serials)

    def _record_with(self, planned: list[Wave]) -> StoredWaves:
        return StoredWaves(
            [*(state.wave for state in self.states.values()), *planned], self.failed_starts, self.silences
        )

    def take_task_events(self) -> list[TaskEvent]:
        """For one report, so that no saved ledger has a result without its note."""
        task_events, self.task_events = self.task_events, []
        if self._changed:
            self._provider_state, self._changed = provider_state.encode(self._record_with([])), False
            task_events.append(ProviderStateChanged(self._provider_state))
        return task_events

    def _change(self, state: WaveState, wave: Wave) -> None:
        self.slots_in_use += wave.slots_in_use - state.wave.slots_in_use
        state.wave, self._changed = wave, True
        state.count_nodes()

    def mark_seen(self, state: WaveState) -> None:
        if not state.wave.seen:
            self._change(state, replace(state.wave, seen=True))

    def give_up(self, state: WaveState) -> None:
        if not state.wave.cancelled:
            self._change(state, replace(state.wave, cancelled=True))

    def mark_reported(self, state: WaveState, indexes: AbstractBitMap) -> None:
        if indexes:
            self._change(state, replace(state.wave, unreported=state.wave.unreported - indexes))

    def count_silences(self, index: int, times: int) -> int:
        self._changed = True
        return self.silences.add(index, times)

    def close(self, state: WaveState) -> None:
        """What the wave didn't report goes again for free."""
        wave = self.states.pop(state.wave.number).wave
        self.slots_in_use -= wave.slots_in_use
        self._changed = True
        if wave.unreported:
            self.task_events.append(Returned(wave.unreported))
        if wave.has_reported:
            self.failed_starts = 0

    def close_unstarted(self, state: WaveState, cause: Cause) -> bool:
        """True if that fails the job, which it never does while another wave may yet run."""
        self.close(state)
        self.failed_starts = max(self.failed_starts, state.wave.after_failed_starts + 1)
        if is_hopeless := self._cannot_start and not self.states:
            self.task_events.append(Refused(cause))
        return is_hopeless
