"""An ArrayJob as it was read at one moment."""

from functools import cached_property
from typing import Any

from pyroaring import BitMap

from poolkeeper.api.conditions import Condition, ConditionType
from poolkeeper.api.job_status import JobStatus
from poolkeeper.jobs.indexes import parse_indexes


class JobView:
    def __init__(self, body: dict[str, Any]) -> None:
        # The resource, as `kubectl get -o json` shows it.
        self.body = body
        self.name: str = body["metadata"]["name"]
        self.uid: str = body["metadata"]["uid"]
        self.spec: dict[str, Any] = body["spec"]

    @cached_property
    def status(self) -> JobStatus:
        return JobStatus.model_validate(self.body.get("status", {}), extra="ignore")

    @property
    def pool_names(self) -> list[str]:
        return list(self.spec.get("pools") or [self.spec["pool"]])

    @property
    def original_uid(self) -> str:
        from poolkeeper.controller import restores

        return restores.original_job_uid(self.body.get("status", {}), self.body["metadata"]["uid"])

    @property
    def is_current(self) -> bool:
        """Whether the status describes the present spec."""
        return bool(self.status.observed_generation == self.body["metadata"]["generation"])

    @property
    def has_ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed") and self.is_current

    @property
    def rerun(self) -> int:
        """The run that the status describes. An earlier release didn't say."""
        refused = self.condition(ConditionType.RERUN_REFUSED)
        return self.status.rerun or (0 if refused or not self.is_current else int(self.spec.get("rerun", 0)))

    @cached_property
    def succeeded(self) -> BitMap:
        """Only the first of them, if `status.indexesTruncated` is set."""
        return parse_indexes(self.status.succeeded_indexes or "")

    @cached_property
    def failed(self) -> BitMap:
        return parse_indexes(self.status.failed_indexes or "")

    @cached_property
    def skipped(self) -> BitMap:
        return parse_indexes(self.status.skipped_indexes or "")

    def condition(self, kind: str) -> Condition | None:
        """If it holds."""
        return next((each for each in self.status.conditions if each.type == kind and each.status == "True"), None)
