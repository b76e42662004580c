"""The operator's copy of one BatchQuota."""

import json
from collections.abc import Mapping

from pydantic import ValidationError

from poolkeeper.api import names, usage
from poolkeeper.api.conditions import Cause, ConditionType, Reason
from poolkeeper.api.model import explain
from poolkeeper.api.quota import JobSelector, QuotaSpec, QuotaStatus
from poolkeeper.controller.cluster import Body
from poolkeeper.controller.tracked import Tracked, TrackingContext
from poolkeeper.jobs.usage import rounded_cost
from poolkeeper.planning import usage_record
from poolkeeper.planning.quotas import Quota
from poolkeeper.planning.usage_record import QuotaSpend


class TrackedQuota(Tracked):
    """Holds one BatchQuota's spec, says which jobs it matches, and writes its status."""

    def __init__(self, body: Body, tracking: TrackingContext) -> None:
        # None if the spec is invalid. `error` then says why.
        self.spec: QuotaSpec | None = None
        self.error: Cause | None = None
        self._selector = JobSelector()
        # Tells one selector from another. None if the selector is invalid.
        self.selector_text: str | None = None
        super().__init__(names.QUOTA_KIND, body, tracking)
        # The namespace's usage has the spend. The status only shows it.
        self.status = QuotaStatus(spent=self.stored.get("spent", 0), previous_period=self.stored.get("previousPeriod"))

    def _edit(self, body: Body) -> None:
        self.spec = None
        self.error = None
        # If the selector itself is invalid, there is no telling which jobs were meant, so the quota holds them all.
        self._selector = JobSelector()
        self.selector_text = None
        try:
            self._selector = JobSelector.model_validate(body["spec"].get("selector", {}))
        except ValidationError as error:
            self.error = self._invalid("no job of the namespace", explain(error, "spec.selector"))
            return
        labels = self._selector.match_labels
        self.selector_text = json.dumps(labels, sort_keys=True) if labels else ""
        try:
            self.spec = QuotaSpec.model_validate(body["spec"])
        except ValidationError as error:
            self.error = self._invalid("none of its jobs", explain(error))

    def _invalid(self, jobs: str, why: str) -> Cause:
        message = f"BatchQuota {self.ref.name} is invalid, so {jobs} starts a task until it is corrected: {why}"
        return Cause(Reason.INVALID_QUOTA, message)

    def _is_superseded_by(self, status: Body) -> bool:
        return False

    def matches(self, owner: str, labels: Mapping[str, str]) -> bool:
        return self._selector.matches(owner, labels)

    def covers_owner(self, owner: str) -> bool:
        """Whether everything that this owner spends counts against the quota, whatever the jobs' labels."""
        if owner in (usage.POOL_ITSELF, usage.OTHERS):
            return not self._selector.match_labels
        return self.matches(owner, {})

    @property
    def _is_monthly(self) -> bool:
        return not (self.spec and self.spec.budget) or self.spec.budget.period == "Month"

    def _spent(self, spend: QuotaSpend, now: float) -> float:
        if not self._is_monthly:
            return spend.total
        return spend.by_month.get(usage_record.month_of(usage_record.day_of(now)), 0.0)

    def to_divide(self, spend: QuotaSpend, now: float) -> Quota:
        assert self.spec
        quota = Quota(self.ref.name, self.spec.max_cores)
        if budget := self.spec.budget:
            quota.money_left = budget.amount - self._spent(spend, now)
            quota.budget_cause = self._why_jobs_wait(budget.amount, quota.money_left, now)
        return quota

    def _why_jobs_wait(self, amount: float, left: float, now: float) -> Cause:
        what = f"BatchQuota {self.ref.name} has spent its budget of {amount:g}"
        if left > 0:
            # Two digits, since each change of the text is a write to every job that waits.
            what = (
                f"BatchQuota {self.ref.name} has about {float(f'{left:.2g}'):g} left of its budget of {amount:g}, "
                "which is kept for other jobs, or is too little for a node to boot and run this job's tasks"
            )
        advice = "have the budget raised"
        if self._is_monthly:
            advice += f", or wait until it starts again on {usage_record.first_day_of_next_month(now)} (UTC)"
        return Cause(Reason.BUDGET_REACHED, f"{what}; {advice}")

    def _ready(self, jobs: int) -> Cause:
        """A selector with a typing mistake is valid, so the message says what the quota has matched."""
        if self.spec and not self.spec.model_dump(exclude={"selector"}, exclude_none=True):
            return Cause(Reason.READY, "the quota sets no limit")
        return Cause(
            Reason.READY, "the quota applies to unfinished jobs" if jobs else "the quota matches no unfinished job"
        )

    def report(self, jobs: int, cores: float, spend: QuotaSpend | None, now: float) -> None:
        status = self.status
        status.observed_generation = self.generation
        status.cores = round(cores, 3)
        if spend:
            status.spent = rounded_cost(self._spent(spend, now))
            last_month = spend.by_month.get(usage_record.month_before(now), 0.0)
            status.previous_period = rounded_cost(last_month) if self._is_monthly else None
        cause = self.error or self._ready(jobs)
        self.set_condition(ConditionType.READY, not self.error, cause, warn=True if self.error else None)
        if self._status() != self.stored:
            self.save_soon()

    def _status(self) -> Body:
        self.status.conditions = list(self.conditions.values())
        return self.status.wire()

    async def _render(self) -> Body:
        return self._status()
