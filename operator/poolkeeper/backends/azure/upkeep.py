"""Creates or adopts a Batch pool, and keeps its settings and marks as they should be."""

from collections.abc import Mapping
from typing import NamedTuple

from poolkeeper.api.azure import AzureSpec
from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.pool_status import AzureStatus
from poolkeeper.api.units import Resources
from poolkeeper.backends.azure import marks, ownership, pool_body, provisioning, sizes, sizing
from poolkeeper.backends.azure.account import Api
from poolkeeper.backends.azure.pool_body import Secrets
from poolkeeper.backends.azure.steering import Steering
from poolkeeper.backends.azure.wire import Json, metadata
from poolkeeper.backends.protocol import Host
from poolkeeper.backends.provider import Context
from poolkeeper.jobs.pool import Pool

_LOST_WRITES_TO_REPORT = 3


class _BodyInputs(NamedTuple):
    spec: PoolSpec
    node: Resources
    next_node: Resources | None
    secrets: Secrets


class Upkeep:
    def __init__(self, pool: Pool, status: AzureStatus, steering: Steering, host: Host, context: Context) -> None:
        self._pool, self._status, self._steering, self._host = pool, status, steering, host
        self._installation = marks.of_installation(context.installation, pool.namespace)
        self._lost_writes = 0
        self._wanted: Json = {}
        self._wanted_for: _BodyInputs | None = None

    @property
    def _azure(self) -> AzureSpec:
        assert self._pool.spec.azure
        return self._pool.spec.azure

    def wanted(self, secrets: Secrets) -> Json:
        """The pool's settings. Empty if they are not ours to write."""
        pool = self._pool
        if pool.spec.scaling.mode == "Observe" or self._azure.pool_id:
            return {}
        if (inputs := _BodyInputs(pool.spec, pool.node, pool.next_node, secrets)) != self._wanted_for:
            self._wanted, self._wanted_for = pool_body.build(pool, self._azure, secrets), inputs
        return self._wanted

    async def create(self, api: Api, wanted: Json, formula: str) -> None:
        status, pool_id = self._status, wanted["id"]
        if self._azure.subnet_id and "accountKey" in (api.login.secret or {}):
            message = "Azure makes a pool with a subnetId only for a service principal or a workload identity"
            raise Problem(Reason.INVALID_SPEC, f"{message}, and credentialsSecret holds a shared key")
        with self._steering.changing(formula=True):
            created = await provisioning.create(api, self._azure, wanted, formula, self._installation)
        self._record_write(pool_id, created, "says that it exists, but doesn't show it")
        if created and status.pool_id:
            self._host.event(Cause(Reason.DRIFT_REPAIRED, f"Batch pool {pool_id} had been deleted; created it again"))
        status.pool_id, status.formula, status.removing_nodes = pool_id, None, None
        self._warn_of_size(wanted)
        self._host.wake()

    async def adopt(self, api: Api, actual: Json) -> None:
        self._status.original = self._status.original or ownership.original_scaling(actual)
        await self._host.save_pool()
        await self.mark(api, actual, marks.of_owner(self._pool))

    async def update_node_settings(self, api: Api, wanted: Json, actual: Json) -> None:
        with self._steering.changing():
            await provisioning.update_node_settings(api, wanted, actual)
        self._warn_of_size(wanted)
        self._host.wake()

    async def update_live_settings(self, api: Api, wanted: Json, actual: Json) -> None:
        with self._steering.changing():
            await provisioning.update_live_settings(api, wanted, actual)

    async def mark(self, api: Api, actual: Json, ours: Mapping[str, str]) -> None:
        with self._steering.changing():
            landed = await ownership.mark(api, actual, ours)
        self._record_write(actual["id"], landed, "keeps answering 412, as when another client changes it all the time")
        self._host.wake()

    async def mark_installation(self, api: Api, actual: Json) -> None:
        """For a pool that an earlier release or installation made. A lost race waits for the next pass."""
        if not self._azure.pool_id and not self._installation.items() <= metadata(actual).items():
            with self._steering.changing():
                await ownership.mark(api, actual, marks.of_owner(self._pool) | self._installation)

    def _warn_of_size(self, wanted: Json) -> None:
        cause = sizing.why_nextflow_refuses(wanted["vmSize"], wanted["taskSlotsPerNode"])
        if cause and not self._azure.task_slots_per_node:
            self._host.event(cause)
        if sizes.needs_grid_driver(wanted["vmSize"]) and pool_body.has_default_image(wanted):
            message = (
                f"{wanted['vmSize']} needs NVIDIA's GRID driver, which the default image may lack; set azure.image"
            )
            self._host.event(Cause(Reason.FIELD_IGNORED, message))

    def _record_write(self, pool_id: str, landed: bool, refusal: str) -> None:
        """A write can lose a race with another client's, so only several losses in a row are reported."""
        self._lost_writes = 0 if landed else self._lost_writes + 1
        if self._lost_writes >= _LOST_WRITES_TO_REPORT:
            raise Problem(Reason.CLOUD_REJECTED, f"Batch pool {pool_id} can't be written: Azure {refusal}")
