"""What the in-memory clouds share: VMs, and tries that run on them and are lost with them.

A cloud has no asyncio task of its own. It catches up with the clock when it is called, and at every tick.
"""

import heapq
import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from poolkeeper.backends.provider import Provider
from poolkeeper.clock import Clock
from poolkeeper.simulation.scenario import START, Assumptions, Report
from poolkeeper.simulation.trace import Trace


class Try(NamedTuple):
    """Identifies one attempt at one task of a job."""

    job_uid: str
    task: int
    attempt: int
    # The job's run, as it was when the task was sent.
    rerun: int = 0
    began: int = 0


class TryOutcome(NamedTuple):
    """How long a try will run, and how it will exit, unless it is killed first."""

    seconds: float
    exit_code: int = 0


class Script(Protocol):
    """Decides what the simulated tasks do. No backend sees it."""

    def begin(self, run: Try, vm: "Vm", now: float) -> TryOutcome: ...

    def end(self, run: Try, exit_code: int | None, now: float) -> None:
        """`exit_code` is None if the try was killed."""


class Occupant(NamedTuple):
    """When a try started on its VM, and how many slots it takes there."""

    since: float
    slots: int


@dataclass(eq=False, slots=True)
class Vm:
    """A simulated virtual machine, with the tries that run on it."""

    name: str
    dedicated: bool
    # How many slots are free.
    free: int
    ready_at: float = math.inf
    billed_since: float | None = None
    tries: dict[Try, Occupant] = field(default_factory=dict)
    preempted_at: float | None = None
    leaving: bool = False


class Cloud(ABC):
    """The base of the in-memory clouds. It boots, preempts and bills VMs, and runs tries on them."""

    # What the backend calls in place of the service. A test may wrap the client, so the provider looks it up for each
    # connection.
    client: Any

    def __init__(self, clock: Clock, script: Script, trace: Trace, assumptions: Assumptions, report: Report) -> None:
        self.clock = clock
        self.trace = trace
        self.assumptions = assumptions
        self.report = report
        self.now = clock.now()
        # An ordered set of the VMs, the oldest first.
        self.vms: dict[Vm, None] = {}
        # How many more spot VMs can be had.
        self.spare_spot = self.capacity = trace.at(self.now - START)
        # The account's quota of VMs, if it has one.
        self.vm_quota: int | None = None
        self._script = script
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._vm_numbers = itertools.count()
        self._preemption_rand = random.Random(0)

    @abstractmethod
    def provider(self) -> Provider:
        """Return the provider of the real backend, connected to this cloud."""

    @abstractmethod
    def leftovers(self) -> list[str]:
        """The ids of what still exists and would cost money or quota."""

    @abstractmethod
    def _act(self) -> None:
        """What the service does by itself at each tick."""

    @abstractmethod
    def _fill(self, vm: Vm) -> None:
        """Start waiting tasks on a VM that may have room."""

    @abstractmethod
    def _on_end(self, vm: Vm, run: Try, since: float, exit_code: int) -> None: ...

    @abstractmethod
    def _on_preempted(self, vm: Vm, lost: list[Try]) -> None: ...

    def catch_up(self) -> None:
        """Run the events that have come due, each at its own time."""
        until = self.clock.now()
        events = self._events
        while events:
            due, _, action = events[0]
            if due > until:
                break
            heapq.heappop(events)
            self.now = due
            action()
        self.now = until

    def tick(self) -> None:
        """Preempt the spot VMs that the trace no longer allows, and let the service act."""
        self.catch_up()
        capacity = self.trace.at(self.now - START)
        self.spare_spot += capacity - self.capacity
        self.capacity = capacity
        if self.spare_spot < 0:
            live = [vm for vm in self.vms if not vm.dedicated and vm.preempted_at is None]
            for vm in self._preemption_rand.sample(live, -self.spare_spot):
                self._preempt(vm)
        self._act()

    def node_state(self) -> tuple[int, ...]:
        """Return counts that change when a VM comes, boots, is preempted or goes, or when a slot fills or empties."""
        ready = [vm for vm in self.vms if vm.ready_at <= self.now]
        running = sum(len(vm.tries) for vm in ready)
        # A short task may have filled a free slot, and emptied it again, since the last call.
        ended = self.report.succeeded if any(vm.free for vm in ready) else 0
        return len(self.vms), len(ready), self.report.boots, self.report.preemptions, running, ended

    def settle_bill(self) -> None:
        """Charge for the VMs that still run."""
        for vm in self.vms:
            if vm.billed_since is not None:
                self._charge(vm, vm.billed_since)
                vm.billed_since = self.now

    def _charge(self, vm: Vm, since: float) -> None:
        if vm.dedicated:
            self.report.dedicated_seconds += self.now - since
        else:
            self.report.spot_seconds += self.now - since

    def _at(self, when: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._order), action))

    def _add_vm(self, dedicated: bool, slots: int) -> Vm:
        vm = Vm(f"vm-{next(self._vm_numbers)}", dedicated, slots)
        self.vms[vm] = None
        self._boot(vm)
        return vm

    def _boot(self, vm: Vm) -> None:
        self.report.boots += 1
        vm.ready_at = self.now + self.assumptions.boot
        vm.billed_since = self.now
        vm.preempted_at = None
        if not vm.dedicated:
            self.spare_spot -= 1
        self._at(vm.ready_at, lambda: self._fill(vm))

    def _power_off(self, vm: Vm) -> list[Try]:
        """Stop the VM and its billing, and return the tries that were killed."""
        if vm.billed_since is not None:
            self._charge(vm, vm.billed_since)
            if not vm.dedicated:
                self.spare_spot += 1
        vm.billed_since = None
        vm.ready_at = math.inf
        lost = list(vm.tries)
        for run in lost:
            self._kill(vm, run)
        return lost

    def _remove_vm(self, vm: Vm) -> list[Try]:
        del self.vms[vm]
        return self._power_off(vm)

    def _preempt(self, vm: Vm) -> None:
        self.report.preemptions += len(vm.tries)
        vm.preempted_at = self.now
        self._on_preempted(vm, self._power_off(vm))

    def _takes_tasks(self, vm: Vm) -> bool:
        return vm.free > 0 and vm.ready_at <= self.now and not vm.leaving

    def _start(self, vm: Vm, run: Try, slots: int) -> None:
        occupant = vm.tries[run] = Occupant(self.now, slots)
        vm.free -= slots
        fate = self._script.begin(run, vm, self.now)

        def end() -> None:
            if vm.tries.get(run) is occupant:
                vm.free += vm.tries.pop(run).slots
                self._script.end(run, fate.exit_code, self.now)
                self._on_end(vm, run, occupant.since, fate.exit_code)

        self._at(self.now + fate.seconds, end)

    def _kill(self, vm: Vm, run: Try) -> None:
        occupant = vm.tries.pop(run)
        vm.free += occupant.slots
        self.report.lost_task_seconds += self.now - occupant.since
        self._script.end(run, None, self.now)
