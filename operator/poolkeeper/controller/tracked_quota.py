"""The operator's copy of one BatchQuota."""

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

_READY = Cause(Reason.READY, "the quota applies")


class TrackedQuota(Tracked):
    """Holds one BatchQuota's spec, says which jobs it matches, and writes its status."""

    def __init__(self, body: Body, tracking: TrackingContext) -> None:
        # None if the spec is invalid. `error` then says why.
        self.spec: QuotaSpec | None = None
        self.error: Cause | None = None
        self._selector = JobSelector()
        super().__init__(names.QUOTA_KIND, body, tracking)
        # The namespace's usage has the spend. The status only shows it.
        self.status = QuotaStatus(spent=self.stored.get("spent", 0), previous_period=self.stored.get("previousPeriod"))

    def _edit(self, body: Body) -> None:
        self.spec = None
        self.error = None
        # If the selector itself is invalid, there is no telling which jobs were meant, so the quota holds them all.
        self._selector = JobSelector()
        try:
            self._selector = JobSelector.model_validate(body["spec"].get("selector", {}))
        except ValidationError as error:
            self.error = self._invalid(explain(error, "spec.selector"))
            return
        try:
            self.spec = QuotaSpec.model_validate(body["spec"])
        except ValidationError as error:
            self.error = self._invalid(explain(error))

    def _invalid(self, why: str) -> Cause:
        message = f"BatchQuota {self.ref.name} is invalid, and its jobs start no task until it is corrected: {why}"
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
            what = f"the budget of {budget.amount:g} in BatchQuota {self.ref.name} is spent, or kept for other jobs"
            advice = "the job goes on if they leave some, or if the budget is raised"
            if self._is_monthly:
                advice += f", and else on {usage_record.first_day_of_next_month(now)} (UTC)"
            quota.money_left = budget.amount - self._spent(spend, now)
            quota.budget_cause = Cause(Reason.BUDGET_REACHED, f"{what}; {advice}")
        return quota

    def report(self, cores: float, spend: QuotaSpend | None, now: float) -> None:
        status = self.status
        status.observed_generation = self.generation
        status.cores = round(cores, 3)
        if spend:
            status.spent = rounded_cost(self._spent(spend, now))
            last_month = spend.by_month.get(usage_record.month_before(now), 0.0)
            status.previous_period = rounded_cost(last_month) if self._is_monthly else None
        self.set_condition(ConditionType.READY, not self.error, self.error or _READY, warn=True if self.error else None)
        if self._status() != self.stored:
            self.save_soon()

    def _status(self) -> Body:
        self.status.conditions = list(self.conditions.values())
        return self.status.wire()

    async def _render(self) -> Body:
        return self._status()
