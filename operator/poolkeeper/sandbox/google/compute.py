"""Answers the Compute Engine calls that read quotas, machine types and instances."""

import re
from collections.abc import Iterable, Mapping

from poolkeeper.sandbox.google.behaviour import EmulatorState
from poolkeeper.sandbox.google.machines import find_machine
from poolkeeper.sandbox.google.names import Location, project_number
from poolkeeper.sandbox.google.quotas import Quotas
from poolkeeper.sandbox.google.scheduler import Scheduler
from poolkeeper.sandbox.google.wire import RpcError

Json = dict[str, object]
# The parameters from a request's path and query.
Parameters = Mapping[str, str]

PROJECT_WIDE = ("CPUS_ALL_REGIONS", "GPUS_ALL_REGIONS")
# These quotas are enforced, but a region doesn't report them.
NOT_IN_REGIONS = {"CPUS_PER_VM_FAMILY", "GPUS_PER_GPU_FAMILY", "HDB_TOTAL_GB", *PROJECT_WIDE}
# A project's quota of global addresses has the same name as the regional quota. VMs use only the regional one.
GLOBAL_ADDRESSES = {"metric": "IN_USE_ADDRESSES", "limit": 4.0, "usage": 0.0}
NO_RESULTS = {"warning": {"code": "NO_RESULTS_ON_PAGE", "message": "There are no results for this scope on this page."}}


class ComputeService:
    """The read-only part of Compute Engine's API, answered from the emulator's quotas and VMs."""

    def __init__(self, emulator_state: EmulatorState, quotas: Quotas, scheduler: Scheduler) -> None:
        self._emulator_state = emulator_state
        self._quotas = quotas
        self._scheduler = scheduler

    def get_region(self, request: Parameters) -> Json:
        self._require("compute.regions.get")
        behaviour = self._emulator_state.behaviour
        location = Location(project_number(request["project"]), request["region"])
        region: Json = {"kind": "compute#region", "name": location.region, "status": "UP"}
        regional_metrics = (metric for metric in behaviour.quotas if metric not in NOT_IN_REGIONS)
        # Google's JSON leaves empty lists out.
        if listed := self._visible_quotas(location, regional_metrics):
            region["quotas"] = listed
        if behaviour.hidden_quotas:
            region["quotaStatusWarning"] = {
                "code": "QUOTA_INFO_UNAVAILABLE",
                "message": "Some quotas could not be read.",
            }
        return region

    def get_project(self, request: Parameters) -> Json:
        self._require("compute.projects.get")
        listed = self._visible_quotas(Location(project_number(request["project"]), ""), PROJECT_WIDE)
        return {"kind": "compute#project", "name": request["project"], "quotas": [GLOBAL_ADDRESSES, *listed]}

    def list_machine_types(self, request: Parameters) -> Json:
        """The first page is empty, as any page of a filtered list may be."""
        self._require("compute.machineTypes.list")
        machine = find_machine(_filter_value(request, "name"))
        if "pageToken" not in request:
            return {"items": {"zones/africa-south1-a": NO_RESULTS}, "nextPageToken": "second"}
        if machine is None or "custom" in machine.name:
            return {"items": {"zones/us-central1-a": NO_RESULTS}}
        shown: Json = {"name": machine.name, "guestCpus": machine.cpus, "memoryMb": machine.memory_mib}
        if machine.gpus:
            shown["accelerators"] = [{"guestAcceleratorType": machine.gpu_type, "guestAcceleratorCount": machine.gpus}]
        return {"items": {"zones/us-central1-a": {"machineTypes": [shown]}}}

    def list_instances(self, request: Parameters) -> Json:
        self._require("compute.instances.list")
        zones: dict[str, list[Json]] = {}
        project = project_number(request["project"])
        job_id = _filter_value(request, "labels.batch-job-id")
        for vm in self._scheduler.live_vms(project, job_id):
            zone, _, number = vm.path.partition("/instances/")
            zones.setdefault(zone, []).append({"id": number, "status": "RUNNING"})
        return {"items": {zone: {"instances": instances} for zone, instances in zones.items()}}

    def _require(self, permission: str) -> None:
        if not self._emulator_state.behaviour.compute_readable:
            raise RpcError("PERMISSION_DENIED", f"Required '{permission}' permission")

    def _visible_quotas(self, location: Location, metrics: Iterable[str]) -> list[Json]:
        limits = self._emulator_state.behaviour.quotas
        hidden = self._emulator_state.behaviour.hidden_quotas
        return [
            {"metric": metric, "limit": float(limits[metric]), "usage": float(self._quotas.usage(location, metric))}
            for metric in metrics
            if metric in limits and metric not in hidden
        ]


def _filter_value(request: Parameters, field: str) -> str:
    match = re.fullmatch(rf'{re.escape(field)} ?= ?"([^"]*)"', request.get("filter", ""))
    if match is None:
        raise RpcError("UNIMPLEMENTED", f'the emulator lists these only with the filter {field} = "..."')
    return match[1]
