"""Estimates how long a wave's VMs have lived, from the times of its Batch job and tries. Batch doesn't list VMs."""

from collections.abc import Iterable
from dataclasses import dataclass

from poolkeeper.backends.google.states import BatchJob, TaskHistory


@dataclass(slots=True)
class _Vm:
    first_try: float
    # The latest time at which the VM is known to have existed.
    last_seen: float
    is_lost: bool = False


class VmTimes:
    """Infers the lifetimes of one wave's VMs from the tries that ran on them, to work out the wave's cost."""

    def __init__(self, nodes: int, tasks_per_vm: int) -> None:
        self._nodes = nodes
        self._tasks_a_vm = tasks_per_vm
        # By instance id.
        self._vms: dict[str, _Vm] = {}
        # By the task's position: the VM of its latest try, and the time of its tries on VMs that Google didn't name.
        self._latest_vm: dict[int, str] = {}
        self._unnamed_seconds: dict[int, float] = {}
        self._has_run_a_task = False

    def record_tries(self, position: int, history: TaskHistory) -> None:
        tries = [(lost.node, lost.started, lost.seconds or 0.0, True) for lost in history.lost]
        if history.started and not any(lost.started == history.started for lost in history.lost):
            tries.append((history.node, history.started, history.seconds or 0.0, False))
        for node, started, seconds, was_lost in tries:
            if node and started:
                vm = self._vms.setdefault(node, _Vm(started, started))
                vm.first_try = min(vm.first_try, started)
                if was_lost:
                    vm.last_seen = started + seconds
                    vm.is_lost = True
                elif started + seconds > vm.last_seen:
                    vm.last_seen = started + seconds
                    vm.is_lost = False
        if unnamed := sum(seconds for node, _, seconds, _ in tries if not node):
            self._unnamed_seconds[position] = unnamed
        self._has_run_a_task |= bool(tries)
        if history.node and history.seconds is None:
            self._latest_vm[position] = history.node
        else:
            self._latest_vm.pop(position, None)

    def record_running(self, positions: Iterable[int], has_queued_tasks: bool, now: float) -> None:
        """Record which VMs are busy.

        A VM that takes no task while tasks are queued has been lost. Any other VM stays until the wave ends.
        """
        busy = {self._latest_vm.get(position) for position in positions}
        for name, vm in self._vms.items():
            if name in busy:
                vm.last_seen = now
                vm.is_lost = False
            elif has_queued_tasks:
                vm.is_lost = True

    def node_seconds(self, job: BatchJob, boot: float, now: float) -> float:
        """The total lifetime of the wave's VMs so far. `boot` is the time that the pool's VMs usually take to start."""
        until = job.ended_at or now
        if job.scheduled_at is None and not self._vms:
            return 0.0
        vms = sorted(self._vms.values(), key=lambda vm: vm.first_try)
        scheduled = job.scheduled_at or 0.0
        if vms and vms[0].first_try >= scheduled:
            boot = min(boot, vms[0].first_try - scheduled)
        # Google reports a shortage some time after it began, so VMs that have yet to show are not counted at once.
        had_all_vms = job.shortage is None and bool(scheduled) and (self._has_run_a_task or job.ended_at is not None)
        seconds = 0.0
        if had_all_vms:
            unseen_vms = max(0, self._nodes - len(vms))
            seconds = unseen_vms * max(0.0, until - scheduled)
        for order, vm in enumerate(vms):
            if had_all_vms and order < self._nodes and scheduled < vm.first_try:
                began = scheduled
            else:
                began = vm.first_try - boot
            ended = vm.last_seen if vm.is_lost else until
            seconds += max(0.0, ended - began)
        return max(seconds, sum(self._unnamed_seconds.values()) / self._tasks_a_vm)
