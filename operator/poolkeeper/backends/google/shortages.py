"""Lowers what a pool asks for after Google has reported a shortage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from poolkeeper.api.conditions import Cause, ConditionType, Reason
from poolkeeper.backends.google.job_waves import JobWaves
from poolkeeper.backends.google.provider_state import VmClass
from poolkeeper.backends.google.states import Shortage
from poolkeeper.backends.google.wave_state import WaveState
from poolkeeper.planning.pace import Pace

# If nothing shows that a shortage is over, its ceiling is lifted after this many boot times.
_RETRY_BOOTS = 4
# A wave with no busy VM for this many boot times is taken to have none.
_NO_VM_AFTER_BOOTS = 2


@dataclass
class Ceiling:
    """A temporary limit on a pool's VMs of one class, with the condition and cause to show on the pool."""

    nodes: int
    until: float
    condition: ConditionType
    cause: Cause


class Shortages:
    """Tracks Google's reports of missing quota or machines, and keeps a `Ceiling` for each class of VM affected."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self.ceilings: dict[VmClass, Ceiling] = {}
        # By wave, the most VMs that the pool has had while the wave was short of quota.
        self._peak_vms: dict[WaveState, int] = {}

    def is_starved(self, state: WaveState, now: float) -> bool:
        """Whether the wave lacks VMs, and either Google has reported a shortage or two boot times have passed."""
        reported = state.shortage is not None and state.shortage.time >= state.full_at - self._pace.poll
        return state.nodes_missing > 0 and (reported or now - state.full_at > 2 * self._pace.boot)

    def is_booting(self, state: WaveState, now: float, boots: int = 1) -> bool:
        """Whether the wave's first VMs may be on their way. Google reports only the VMs that it fails to make."""
        if state.queued or state.busy_at > state.queued_at:
            return False
        return now - state.queued_at <= boots * self._pace.boot

    def update(self, jobs: Sequence[JobWaves], now: float) -> None:
        """Set and lift the ceilings. Also give up the waves that have no VM and ask for more than is available."""
        states = [state for job in jobs for state in job.states.values()]
        up = {VmClass.DEDICATED: 0, VmClass.SPOT: 0}
        for state in states:
            if state.queued:
                state.queued_at = now
            if state.busy_tasks:
                state.busy_at = now
            up[state.vm_class] += state.nodes_up
        for job in jobs:
            for state in job.states.values():
                shortage = state.shortage
                if shortage and self.is_starved(state, now):
                    self.ceilings[state.vm_class] = self._ceiling(state, shortage, states, up[state.vm_class], now)
                    if self._has_no_vm(state, now) and (shortage.metric or state.wave.nodes > 1):
                        job.give_up(state)
        if self._peak_vms:
            self._peak_vms = {state: self._peak_vms[state] for state in states if state in self._peak_vms}
        self._lift_ceilings(up, now)

    def _lift_ceilings(self, up: dict[VmClass, int], now: float) -> None:
        for vm_class, ceiling in list(self.ceilings.items()):
            delivered = ceiling.condition is ConditionType.CAPACITY_SHORT and up[vm_class] >= ceiling.nodes
            if delivered or now >= ceiling.until:
                del self.ceilings[vm_class]

    def _has_no_vm(self, state: WaveState, now: float) -> bool:
        return state.queued or now - max(state.queued_at, state.busy_at) > _NO_VM_AFTER_BOOTS * self._pace.boot

    def _ceiling(self, state: WaveState, shortage: Shortage, states: list[WaveState], up: int, now: float) -> Ceiling:
        until = now + _RETRY_BOOTS * self._pace.boot
        if shortage.metric is None:
            # One more VM is asked for, to show when there are machines again.
            cause = Cause(Reason.ALLOCATION_FAILED, f"{shortage.text}; try other zones, or a spot fallback")
            return Ceiling(up + 1, until, ConditionType.CAPACITY_SHORT, cause)
        cause = Cause(Reason.QUOTA_EXCEEDED, f"Google held VMs back ({shortage.text}), so fewer are asked for")
        return Ceiling(self._within_quota(state, shortage, states, up, now), until, ConditionType.QUOTA_BLOCKED, cause)

    def _within_quota(self, state: WaveState, shortage: Shortage, states: list[WaveState], up: int, now: float) -> int:
        """How many VMs the quota seems to hold. VMs that are booting take quota too."""
        peers = [peer for peer in states if peer.vm_class is state.vm_class]
        booting = sum(peer.nodes_missing for peer in peers if self.is_booting(peer, now, _NO_VM_AFTER_BOOTS))
        if state.queued:
            # Waves are read at different moments. A wave that was queued with no shortage may have taken quota since.
            ahead = sum(peer.nodes_missing for peer in peers if peer.queued and not peer.shortage)
            return up + booting + ahead + math.floor(shortage.fits * state.wave.nodes + 1e-9)
        self._peak_vms[state] = max(up, self._peak_vms.get(state, 0))
        # A wave that has reported a task has had a VM, even if it was never seen busy.
        return max(self._peak_vms[state], up + booting, state.wave.has_reported)
