"""What Google last showed of a wave."""

import math

from poolkeeper.backends.google.provider_state import Wave, WaveSettings
from poolkeeper.backends.google.states import Shortage


class WaveState:
    """An open wave, with what Google last showed of it and the counts of VMs that follow. Kept only in memory."""

    def __init__(self, wave: Wave, terms: WaveSettings, now: float) -> None:
        # Change `wave` only through `JobWaves`, which keeps the provider state up to date.
        self.wave = wave
        self.terms = terms
        self.vm_class = wave.vm_class
        self.per_node = math.ceil(wave.parallelism / wave.nodes)
        self.shortage: Shortage | None = None
        # The wave is in Google's queue, where it has no VM.
        self.queued = False
        # Google is ending the wave, or has cancelled it.
        self.stopping = False
        # Google has ended the wave, though not all of its tasks have been listed yet.
        self.ended = False
        # When the wave last had all the VMs that it can use, was last seen queued, and was last seen with a busy VM.
        self.full_at = now
        self.queued_at = now
        self.busy_at = now
        self.busy_tasks = 0
        # Failed tasks whose outcome is decided when the wave ends.
        self.undecided_tasks = 0
        # The most VMs that were busy at once since the wave's latest shortage.
        self._most_up = 0
        # `count_nodes` derives these counts. They are cached, since they are read far more often than they change.
        self.nodes_up = 0
        self.nodes_missing = 0
        self.nodes_idle = 0
        self.count_nodes()

    def record_shortage(self, shortage: Shortage | None) -> None:
        if shortage != self.shortage:
            self.shortage = shortage
            self._most_up = 0

    def resume_timers(self, scheduled_at: float | None) -> None:
        """Set the timers from Google's times after a restart.

        Otherwise an operator that keeps restarting would wait for the wave's VMs forever.
        """
        if self.shortage and scheduled_at and not self.busy_tasks:
            self.queued_at = min(self.queued_at, scheduled_at)
            self.full_at = min(self.full_at, self.shortage.time)

    def count_nodes(self) -> None:
        wave = self.wave
        useful = math.ceil((len(wave.unreported) - self.undecided_tasks) / self.per_node)
        self.nodes_up = min(wave.nodes, math.ceil(self.busy_tasks / self.per_node))
        if wave.cancelled:
            self.nodes_missing = 0
        else:
            self.nodes_missing = max(0, min(wave.nodes, useful) - self.nodes_up)
        self._most_up = max(self._most_up, self.nodes_up)
        self.nodes_idle = max(0, self._nodes_allocated - self.nodes_up - self.nodes_missing)

    @property
    def _nodes_allocated(self) -> int:
        """An estimate, since Google doesn't list a Batch job's VMs. Without a shortage, a wave has all of its VMs."""
        if self.queued or self.ended or not self.wave.seen:
            return 0
        return self._most_up if self.shortage else self.wave.nodes
