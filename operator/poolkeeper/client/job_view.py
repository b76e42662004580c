"""The client's view of a job."""

from functools import cached_property
from typing import Any

from pyroaring import BitMap

from poolkeeper.api import names
from poolkeeper.api.conditions import Condition, ConditionType
from poolkeeper.api.job_status import JobStatus
from poolkeeper.jobs.indexes import parse_indexes


class JobView:
    """A copy of an ArrayJob as it was at one moment. It does not follow later changes."""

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
    def owner(self) -> str | None:
        """The Kubernetes user who created the job. None if its manifest names nobody."""
        return self.body["metadata"].get("annotations", {}).get(names.OWNER_ANNOTATION) or None

    @property
    def pool_names(self) -> list[str]:
        return list(self.spec.get("pools") or [self.spec["pool"]])

    @property
    def original_uid(self) -> str:
        """The uid that the job's stored and cloud objects are named after. It differs from `uid` after a restore."""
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
        """The number of the run that the status describes. A status that an earlier release wrote lacks that number."""
        refused = self.condition(ConditionType.RERUN_REFUSED)
        if self.status.rerun:
            return self.status.rerun
        if refused or not self.is_current:
            return 0
        return int(self.spec.get("rerun", 0))

    @cached_property
    def succeeded(self) -> BitMap:
        """The indexes of the tasks that succeeded. If `status.indexesTruncated` is set, only the first ones."""
        return parse_indexes(self.status.succeeded_indexes or "")

    @cached_property
    def failed(self) -> BitMap:
        return parse_indexes(self.status.failed_indexes or "")

    @cached_property
    def skipped(self) -> BitMap:
        return parse_indexes(self.status.skipped_indexes or "")

    @cached_property
    def to_cancel(self) -> BitMap:
        """The indexes in `cancelIndexes`. A task that had ended before it was cancelled keeps its result."""
        return parse_indexes(self.spec.get("cancelIndexes", ""))

    def condition(self, kind: str) -> Condition | None:
        """The condition of this type, or None unless its status is True."""
        for condition in self.status.conditions:
            if condition.type == kind and condition.status == "True":
                return condition
        return None
