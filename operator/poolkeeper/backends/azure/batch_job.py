"""The state of one Batch job, and the calls that change it."""

import math
from collections.abc import Awaitable, Mapping

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.azure import marks
from poolkeeper.backends.azure.account import Api, JobListing
from poolkeeper.backends.azure.client import AzureApiError, JobSummary
from poolkeeper.backends.azure.wire import Json, metadata, metadata_items
from poolkeeper.clock import Clock

# Two states of our own, in addition to Azure's.
ABSENT = "absent"
UNKNOWN = "unknown"
# The state of a Batch job that has left the listing of live jobs, by its previous state.
_ONCE_UNLISTED = {"terminating": "completed", "completed": "completed", "deleting": ABSENT, ABSENT: ABSENT}


class BatchJobHandle:
    """Tracks one Batch job's state. The account's shared listing usually supplies that, at no extra call."""

    def __init__(self, job_id: str, run_began: int, state: str, clock: Clock) -> None:
        self.id = job_id
        self.state = state
        self._clock = clock
        self._run_began = run_began
        # True if a run that was lost in a restore has a Batch job with this id. That Batch job is treated as completed
        # and without tasks, and so is replaced.
        self.is_taken = False
        self._priority: int | None = None
        self._metadata: Mapping[str, str] = {}
        # A listing that was requested before this time is older than `state`.
        self._known_at = -math.inf

    @property
    def has_ended(self) -> bool:
        return self.state in ("terminating", "completed", "deleting", ABSENT)

    @property
    def is_changing(self) -> bool:
        return self.state in ("disabling", "enabling", "terminating", "deleting")

    def record_listing(self, api: Api, listing: JobListing) -> None:
        if listing.asked_at > self._known_at:
            self._known_at = listing.asked_at
            self._record_state(api, listing.by_id.get(self.id), _ONCE_UNLISTED.get(self.state, UNKNOWN))

    async def read(self, api: Api) -> None:
        found = await api.client.get_job(self.id)
        self._known_at = self._clock.steady()
        self._record_state(api, found, ABSENT)

    def _record_state(self, api: Api, found: JobSummary | None, state_if_missing: str) -> None:
        previous = self.state
        if found:
            self.is_taken = marks.run_began(found.metadata) != self._run_began
            self.state = "completed" if self.is_taken and found.state != "deleting" else found.state
            self._priority = found.priority
            self._metadata = found.metadata
        else:
            self.state = state_if_missing
            if self.state == ABSENT:
                self.is_taken = False
        if previous != self.state and self.state in (ABSENT, "completed"):
            api.job_quota.record_job_ended()

    async def _change(self, call: Awaitable[None], state: str) -> None:
        """A call that fails may still have been applied, so a failure leaves the state unknown."""
        self.state = UNKNOWN
        self._known_at = math.inf
        try:
            await call
            self.state = state
        finally:
            self._known_at = self._clock.steady()

    async def create(self, api: Api, body: Json) -> None:
        """The state is `ABSENT` afterwards only if the account's job quota refused the request."""
        try:
            await self._change(api.client.create_job(body), "active")
            self._priority = body["priority"]
            self._metadata = metadata(body)
        except AzureApiError as refusal:
            if refusal.cause.reason is Reason.QUOTA_EXCEEDED:
                self.state = ABSENT
            elif refusal.status != 409:
                raise Problem(*refusal.cause) from None

    def lacks(self, priority: int, wanted: Mapping[str, str]) -> bool:
        return self.state == "active" and (priority != self._priority or not wanted.items() <= self._metadata.items())

    async def update(self, api: Api, priority: int, wanted: Mapping[str, str]) -> None:
        fields: Json = {"priority": priority}
        if (merged := {**self._metadata, **wanted}) != self._metadata:
            fields["metadata"] = metadata_items(merged)
        await self._change(api.client.update_job(self.id, fields), "active")
        self._priority = priority
        self._metadata = merged

    async def disable(self, api: Api) -> None:
        # Queued tasks are deleted once the state is "disabled", so that state must be read from Azure, not assumed.
        await self._change(api.client.disable_job(self.id), UNKNOWN)

    async def enable(self, api: Api) -> None:
        await self._change(api.client.enable_job(self.id), "enabling")

    async def terminate(self, api: Api) -> None:
        await self._change(api.client.terminate_job(self.id), "terminating")

    async def delete(self, api: Api) -> None:
        await self._change(api.client.delete_job(self.id), "deleting")
