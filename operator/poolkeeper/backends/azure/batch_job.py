"""The state of one Batch job, and the calls that change it. The account's listing tells most of it for free."""

import math
from collections.abc import Awaitable, Mapping

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.azure import marks
from poolkeeper.backends.azure.account import Api, JobListing
from poolkeeper.backends.azure.client import JobSummary, Refusal
from poolkeeper.backends.azure.wire import Json, metadata, metadata_items
from poolkeeper.clock import Clock

# Beside Azure's own states.
ABSENT, UNKNOWN = "absent", "unknown"
# What a job is, if it was in this state and is no longer listed.
_ONCE_UNLISTED = {"terminating": "completed", "completed": "completed", "deleting": ABSENT, ABSENT: ABSENT}


class BatchJobHandle:
    def __init__(self, job_id: str, run_began: int, state: str, clock: Clock) -> None:
        self.id, self.state, self._clock = job_id, state, clock
        self._run_began = run_began
        # The id is that of a lost run's Batch job. It counts as a completed one without tasks, and so is replaced.
        self.is_taken = False
        self._priority: int | None = None
        self._metadata: Mapping[str, str] = {}
        # A listing that was asked for before this is older than what we know.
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
            self._provider_state(api, listing.by_id.get(self.id), _ONCE_UNLISTED.get(self.state, UNKNOWN))

    async def read(self, api: Api) -> None:
        found = await api.client.get_job(self.id)
        self._known_at = self._clock.steady()
        self._provider_state(api, found, ABSENT)

    def _provider_state(self, api: Api, found: JobSummary | None, otherwise: str) -> None:
        known, self.state = self.state, found.state if found else otherwise
        if found:
            self.is_taken = marks.run_began(found.metadata) != self._run_began
        elif self.state == ABSENT:
            self.is_taken = False
        if found and self.is_taken and found.state != "deleting":
            self.state = "completed"
        if known != self.state and self.state in (ABSENT, "completed"):
            api.job_quota.freed()
        if found:
            self._priority, self._metadata = found.priority, found.metadata

    async def _change(self, call: Awaitable[None], state: str) -> None:
        """A call that fails may have been applied all the same."""
        self.state, self._known_at = UNKNOWN, math.inf
        try:
            await call
            self.state = state
        finally:
            self._known_at = self._clock.steady()

    async def create(self, api: Api, body: Json) -> None:
        """It stays absent only if the account has no room for it."""
        try:
            await self._change(api.client.create_job(body), "active")
            self._priority, self._metadata = body["priority"], metadata(body)
        except Refusal as refusal:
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
        self._priority, self._metadata = priority, merged

    async def disable(self, api: Api) -> None:
        # Queued tasks are deleted on the strength of this state, so it has to be read.
        await self._change(api.client.disable_job(self.id), UNKNOWN)

    async def enable(self, api: Api) -> None:
        await self._change(api.client.enable_job(self.id), "enabling")

    async def terminate(self, api: Api) -> None:
        await self._change(api.client.terminate_job(self.id), "terminating")

    async def delete(self, api: Api) -> None:
        await self._change(api.client.delete_job(self.id), "deleting")
