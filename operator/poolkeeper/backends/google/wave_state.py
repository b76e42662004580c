"""What Google last showed of a wave."""

import math

from poolkeeper.backends.google.provider_state import Terms, Wave
from poolkeeper.backends.google.states import Shortage


class WaveState:
    def __init__(self, wave: Wave, terms: Terms, now: float) -> None:
        # Changed through `JobWaves`, which keeps the note up to date.
        self.wave, self.terms = wave, terms
        self.vm_class, self.per_node = wave.vm_class, math.ceil(wave.parallelism / wave.nodes)
        self.shortage: Shortage | None = None
        # In Google's queue, where it has no VM.
        self.queued = False
        # Google is ending it, or has cancelled it.
        self.stopping = False
        # Google has ended it, though not all of its tasks have been listed yet.
        self.ended = False
        # When it last had all the VMs that it can use, was last seen in the queue, and last seen with a busy VM.
        self.full_at = self.queued_at = self.busy_at = now
        self.busy_tasks = 0
        # Failed tasks whose fate is settled when the wave ends.
        self.undecided_tasks = 0
        # The most VMs that were busy at once since its latest shortage.
        self._most_up = 0
        # These follow from the rest. They are read far more often than they change.
        self.nodes_up = self.nodes_missing = self.nodes_idle = 0
        self.count_nodes()

    def record_shortage(self, shortage: Shortage | None) -> None:
        if shortage != self.shortage:
            self.shortage, self._most_up = shortage, 0

    def resume_timers(self, scheduled_at: float | None) -> None:
        """After a restart. Otherwise an operator that keeps restarting would wait for the wave's VMs for good."""
        if self.shortage and scheduled_at and not self.busy_tasks:
            self.queued_at = min(self.queued_at, scheduled_at)
            self.full_at = min(self.full_at, self.shortage.time)

    def count_nodes(self) -> None:
        wave = self.wave
        useful = math.ceil((len(wave.unreported) - self.undecided_tasks) / self.per_node)
        self.nodes_up = min(wave.nodes, math.ceil(self.busy_tasks / self.per_node))
        self.nodes_missing = 0 if wave.cancelled else max(0, min(wave.nodes, useful) - self.nodes_up)
        self._most_up = max(self._most_up, self.nodes_up)
        self.nodes_idle = max(0, self._nodes_had - self.nodes_up - self.nodes_missing)

    @property
    def _nodes_had(self) -> int:
        """Google doesn't list a job's VMs. It has all that it asked for, unless Google has reported a shortage."""
        if self.queued or self.ended or not self.wave.seen:
            return 0
        return self._most_up if self.shortage else self.wave.nodes
