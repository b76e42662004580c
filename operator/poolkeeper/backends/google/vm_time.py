"""How long a wave's VMs have lived. Batch doesn't list them, so that follows from the job's and tries' times."""

from collections.abc import Iterable
from dataclasses import dataclass

from poolkeeper.backends.google.states import BatchJob, TaskHistory


@dataclass(slots=True)
class _Vm:
    first_try: float
    # The latest time at which it is known to have existed.
    last_seen: float
    is_lost: bool = False


class VmTimes:
    def __init__(self, nodes: int, tasks_a_vm: int) -> None:
        self._nodes, self._tasks_a_vm = nodes, tasks_a_vm
        # By instance id.
        self._vms: dict[str, _Vm] = {}
        # By the task's position: the VM of its latest try, and the time of its tries on VMs that Google didn't name.
        self._latest_vm: dict[int, str] = {}
        self._unnamed_seconds: dict[int, float] = {}
        self._has_run_a_task = False

    def record_tries(self, position: int, history: TaskHistory) -> None:
        tries = [(each.node, each.started, each.seconds or 0.0, True) for each in history.lost]
        if history.started and not any(each.started == history.started for each in history.lost):
            tries.append((history.node, history.started, history.seconds or 0.0, False))
        for node, started, seconds, was_lost in tries:
            if node and started:
                vm = self._vms.setdefault(node, _Vm(started, started))
                vm.first_try = min(vm.first_try, started)
                if was_lost:
                    vm.last_seen, vm.is_lost = started + seconds, True
                elif started + seconds > vm.last_seen:
                    vm.last_seen, vm.is_lost = started + seconds, False
        if unnamed := sum(seconds for node, _, seconds, _ in tries if not node):
            self._unnamed_seconds[position] = unnamed
        self._has_run_a_task |= bool(tries)
        if history.node and history.seconds is None:
            self._latest_vm[position] = history.node
        else:
            self._latest_vm.pop(position, None)

    def record_running(self, positions: Iterable[int], has_queued_tasks: bool, now: float) -> None:
        """A VM that takes no task while some are queued has been lost. Otherwise it stays until the wave ends."""
        busy = {self._latest_vm.get(position) for position in positions}
        for name, vm in self._vms.items():
            if name in busy:
                vm.last_seen, vm.is_lost = now, False
            elif has_queued_tasks:
                vm.is_lost = True

    def node_seconds(self, job: BatchJob, boot: float, now: float) -> float:
        """`boot` is what the pool's VMs usually take to start."""
        until = job.ended_at or now
        if job.scheduled_at is None and not self._vms:
            return 0.0
        vms = sorted(self._vms.values(), key=lambda vm: vm.first_try)
        scheduled = job.scheduled_at or 0.0
        if vms and vms[0].first_try >= scheduled:
            boot = min(boot, vms[0].first_try - scheduled)
        # Google reports a shortage some time after it began, so VMs that have yet to show are not counted at once.
        had_all = job.shortage is None and bool(scheduled) and (self._has_run_a_task or job.ended_at is not None)
        seconds = max(0, self._nodes - len(vms)) * max(0.0, until - scheduled) if had_all else 0.0
        for place, vm in enumerate(vms):
            began = scheduled if had_all and place < self._nodes and scheduled < vm.first_try else vm.first_try - boot
            seconds += max(0.0, (vm.last_seen if vm.is_lost else until) - began)
        return max(seconds, sum(self._unnamed_seconds.values()) / self._tasks_a_vm)
