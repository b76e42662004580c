"""The spec and status of a BatchQuota."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, field_validator

from poolkeeper.api import names
from poolkeeper.api.conditions import Conditions
from poolkeeper.api.model import Model, Rule

_LABEL_KEY = re.compile(rf"([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?{names.LABEL_VALUE}")
_LABEL_VALUE = re.compile(rf"({names.LABEL_VALUE})?")


class JobSelector(Model):
    """Chooses the jobs that a quota applies to."""

    match_labels: Annotated[dict[str, Annotated[str, Field(max_length=1024)]], Field(max_length=32)] = {}
    """The labels that a job must have, or must have had when it was created. The key `poolkeeper.dev/owner` stands for
    the job's owner, and with an empty value it selects the jobs that have none."""

    @field_validator("match_labels")
    @classmethod
    def _could_match(cls, labels: dict[str, str]) -> dict[str, str]:
        """A selector that no job can match would silently limit nothing."""
        for key, value in labels.items():
            if not _LABEL_KEY.fullmatch(key):
                raise ValueError(f"{key[:80]!r} is not the name of a label")
            if key != names.OWNER_ANNOTATION and not _LABEL_VALUE.fullmatch(value):
                raise ValueError(f"no label can have the value given for {key}")
        return labels

    def matches(self, owner: str, labels: Mapping[str, str]) -> bool:
        for key, value in self.match_labels.items():
            actual = owner if key == names.OWNER_ANNOTATION else labels.get(key)
            if actual != value:
                return False
        return True


class QuotaBudget(Model):
    """A limit on what some jobs spend together."""

    amount: Annotated[float, Field(ge=0, le=1e15)]
    """The most that the jobs may spend, in the currency of the pools' `prices`."""
    period: Literal["Month", "Total"] = "Month"
    """With `Month`, spend counts from the start of each month, in UTC. With `Total`, it never starts again."""


class QuotaSpec(Model):
    """The limits on the jobs of a namespace, or on some of them."""

    selector: JobSelector = JobSelector()
    """The jobs that the quota applies to. By default, all jobs of the namespace."""
    max_cores: Annotated[float, Field(ge=0, le=1e9)] | None = None
    """The most cores that the jobs may have booked at once, over all pools."""
    max_priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] | None = None
    """A job with a higher `priority` counts as having this one."""
    budget: QuotaBudget | None = None
    """No task starts that is expected to take the jobs' spend past this."""
    weight: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """The namespace's share of a cloud quota that several namespaces contend for. Without any, it is 1. If several
    quotas state a weight, the lowest applies."""

    rules = [
        Rule(
            "!has(self.weight) || size(self.selector.matchLabels) == 0",
            "weight is for a whole namespace, so put it in a quota that has no selector",
            "weight",
            lambda spec: spec.weight is None or not spec.selector.match_labels,
        )
    ]


class QuotaStatus(Model):
    """How much of its limits a quota's jobs use."""

    observed_generation: int = 0
    """The generation of the spec that this status describes."""
    cores: float = 0
    """The cores that the jobs' running tasks have booked."""
    spent: float = 0
    """What the jobs have spent this month, or in all if `budget.period` is `Total`."""
    previous_period: float | None = None
    """What the jobs spent last month. Absent if `budget.period` is `Total`."""
    conditions: Conditions = []
    """`Ready` is False if the spec is invalid."""
