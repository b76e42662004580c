"""Creates, boots and removes the VMs of a job's managed instance group."""

import itertools
import math
import time
from collections import Counter
from dataclasses import dataclass, field

from poolkeeper.sandbox.google import wording
from poolkeeper.sandbox.google.agent import Agent
from poolkeeper.sandbox.google.attempt import Attempt
from poolkeeper.sandbox.google.job import EmulatedJob
from poolkeeper.sandbox.google.quotas import Quotas

GROUP_COST = Counter(REGIONAL_INSTANCE_GROUP_MANAGERS=1)
INSTANCE_IDS = itertools.count(4 * 10**18)


@dataclass(eq=False)
class EmulatedVm:
    """One VM of a job, with the quota that it uses and the tries that run on it."""

    path: str
    agent: Agent
    cost: Counter[str]
    created_at: float
    is_booted: bool = False
    removed_at: float | None = None
    attempts: set[Attempt] = field(default_factory=set)


class VmGroup:
    """A job's managed instance group, which grows as far as quota and Spot capacity allow."""

    def __init__(self, job: EmulatedJob, quotas: Quotas) -> None:
        self._job = job
        self._emulator_state = job.emulator_state
        self._quotas = quotas
        self._reported_at: dict[str, float] = {}
        self.vms: list[EmulatedVm] = []

    @property
    def live_vms(self) -> list[EmulatedVm]:
        return [vm for vm in self.vms if vm.removed_at is None]

    def passes_quota_check(self, count: int) -> bool:
        vm_cost = self._quotas.vm_cost(self._job.plan)
        cost = Counter({metric: amount * count for metric, amount in vm_cost.items()})
        shortage = self._quotas.shortage(self._job.location, cost + GROUP_COST)
        if shortage is None:
            return True
        if self._report_problem(f"check {shortage.metric}", wording.quota_delay(self._job.uid, shortage)):
            self._quotas.shortage_events += 1
        return False

    def grow_to(self, count: int) -> None:
        """Add VMs up to `count`. A lost VM counts until it is gone, so its replacement needs no extra quota."""
        job = self._job
        quotas = self._quotas
        capacity = self._emulator_state.behaviour.spot_capacity
        while len(self.vms) < count:
            name = f"{job.uid}-group0-{len(self.vms)}"
            cost = quotas.vm_cost(job.plan)
            charge = cost if self.vms else cost + GROUP_COST
            if shortage := quotas.shortage(job.location, charge):
                if self._report_problem(shortage.metric, wording.quota_exceeded(name, shortage, job.location.region)):
                    quotas.shortage_events += 1
                return
            if job.plan.is_spot and capacity is not None and quotas.spot_vms >= capacity:
                self._report_problem("capacity", wording.zone_exhausted(name, job.project, job.plan.zone))
                return
            quotas.take(job.location, charge)
            quotas.spot_vms += job.plan.is_spot
            number = next(INSTANCE_IDS)
            path = f"zones/{job.plan.zone}/instances/{number}"
            self.vms.append(EmulatedVm(path, Agent(self._emulator_state, number), cost, time.monotonic()))

    def newly_booted(self) -> list[EmulatedVm]:
        behaviour = self._emulator_state.behaviour
        created_by = time.monotonic() - self._emulator_state.real_seconds(behaviour.boot_seconds)
        vms = [vm for vm in self.live_vms if not vm.is_booted and vm.created_at <= created_by]
        if not behaviour.agents_report:
            return []
        for vm in vms:
            vm.is_booted = True
        return vms

    def remove(self, vm: EmulatedVm, exit_code: int = wording.UNKNOWN_FAILURE) -> None:
        vm.removed_at = time.monotonic()
        self._quotas.spot_vms -= self._job.plan.is_spot
        for attempt in vm.attempts:
            attempt.stop(exit_code)

    def release_removed(self) -> None:
        removed_by = time.monotonic() - self._emulator_state.real_seconds(
            self._emulator_state.behaviour.vm_removal_seconds
        )
        gone = {vm for vm in self.vms if vm.removed_at is not None and vm.removed_at <= removed_by and not vm.attempts}
        if gone:
            self.vms = [vm for vm in self.vms if vm not in gone]
            # The group's own quota is released with its last VM.
            group_cost: Counter[str] = Counter() if self.vms else GROUP_COST
            freed = sum((vm.cost for vm in gone), group_cost)
            self._quotas.release(self._job.location, freed)
        for vm in gone:
            vm.agent.erase_disk()

    def _report_problem(self, subject: str, text: str) -> bool:
        """Add an event about a lasting problem, at most once per `lap_seconds`. Return whether one was added."""
        now = time.monotonic()
        lap = self._emulator_state.real_seconds(self._emulator_state.behaviour.lap_seconds)
        if now - self._reported_at.get(subject, -math.inf) < lap:
            return False
        self._reported_at[subject] = now
        self._job.add_event("OPERATIONAL_INFO", text)
        return True
