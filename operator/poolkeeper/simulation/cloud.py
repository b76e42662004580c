"""What the in-memory clouds share: VMs, and tries that run on them and are lost with them.

A cloud has no task of its own. It catches up with the clock when it is called, and at every tick.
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

# The service acts by itself this often: Azure samples and resizes, and Google makes and ends VMs.
TICK = 30.0


class Try(NamedTuple):
    job_uid: str
    task: int
    attempt: int
    # The run of the job, as the task was sent with it.
    rerun: int = 0
    began: int = 0


class Fate(NamedTuple):
    seconds: float
    exit_code: int = 0


class Script(Protocol):
    """What the tasks do. No backend sees it."""

    def begin(self, run: Try, vm: "Vm", now: float) -> Fate: ...

    def end(self, run: Try, exit_code: int | None, now: float) -> None:
        """`exit_code` is None if the try was killed."""


class Occupant(NamedTuple):
    since: float
    slots: int


@dataclass(eq=False, slots=True)
class Vm:
    name: str
    dedicated: bool
    # In slots.
    free: int
    ready_at: float = math.inf
    billed_since: float | None = None
    tries: dict[Try, Occupant] = field(default_factory=dict)
    preempted_at: float | None = None
    leaving: bool = False


class Cloud(ABC):
    # What the backend calls in place of the service. A test may wrap it, so the kind looks it up for each connection.
    client: Any

    def __init__(self, clock: Clock, script: Script, trace: Trace, assumptions: Assumptions, report: Report) -> None:
        self.clock, self.trace, self.assumptions, self.report = clock, trace, assumptions, report
        self.now = clock.now()
        # In the order that they were made. The values mean nothing.
        self.vms: dict[Vm, None] = {}
        # How many more spot VMs can be had.
        self.spare_spot = self.capacity = trace.at(self.now - START)
        self._script = script
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order, self._vm_numbers = itertools.count(), itertools.count()
        self._chance = random.Random(0)

    @abstractmethod
    def kind(self) -> Provider:
        """The real backend, connected to this cloud."""

    @abstractmethod
    def leftovers(self) -> list[str]:
        """The ids of what still exists and would cost money or quota."""

    @abstractmethod
    def _act(self) -> None:
        """What the service does by itself at each tick."""

    @abstractmethod
    def _fill(self, vm: Vm) -> None:
        """Start what waits, on a VM that may have room."""

    @abstractmethod
    def _on_end(self, vm: Vm, run: Try, since: float, exit_code: int) -> None: ...

    @abstractmethod
    def _on_preempted(self, vm: Vm, lost: list[Try]) -> None: ...

    def catch_up(self) -> None:
        until, events = self.clock.now(), self._events
        while events:
            due, _, happen = events[0]
            if due > until:
                break
            heapq.heappop(events)
            self.now = due
            happen()
        self.now = until

    def tick(self) -> None:
        self.catch_up()
        capacity = self.trace.at(self.now - START)
        self.capacity, self.spare_spot = capacity, self.spare_spot + capacity - self.capacity
        if self.spare_spot < 0:
            live = [vm for vm in self.vms if not vm.dedicated and vm.preempted_at is None]
            for vm in self._chance.sample(live, -self.spare_spot):
                self._preempt(vm)
        self._act()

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

    def _at(self, when: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._order), happen))

    def _add_vm(self, dedicated: bool, slots: int) -> Vm:
        vm = Vm(f"vm-{next(self._vm_numbers)}", dedicated, slots)
        self.vms[vm] = None
        self._boot(vm)
        return vm

    def _boot(self, vm: Vm) -> None:
        self.report.boots += 1
        vm.ready_at, vm.billed_since, vm.preempted_at = self.now + self.assumptions.boot, self.now, None
        self.spare_spot -= not vm.dedicated
        self._at(vm.ready_at, lambda: self._fill(vm))

    def _power_off(self, vm: Vm) -> list[Try]:
        """Returns the tries that it ran."""
        if vm.billed_since is not None:
            self._charge(vm, vm.billed_since)
            self.spare_spot += not vm.dedicated
        vm.billed_since, vm.ready_at, lost = None, math.inf, list(vm.tries)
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
