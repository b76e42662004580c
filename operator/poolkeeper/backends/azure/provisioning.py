"""Creates or adopts a Batch pool, and keeps its settings and marks as the spec has them."""

from collections.abc import Mapping
from typing import NamedTuple

from poolkeeper.api.azure import AzureSpec
from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.pool_status import AzureStatus
from poolkeeper.api.units import Resources
from poolkeeper.backends.azure import marks, ownership, pool_body, sizes, sizing
from poolkeeper.backends.azure.account import Api
from poolkeeper.backends.azure.marks import LIVE_DIGEST, NODE_DIGEST
from poolkeeper.backends.azure.pool_body import EVALUATION_INTERVAL, Secrets
from poolkeeper.backends.azure.scaler import PoolScaler
from poolkeeper.backends.azure.wire import Json, metadata, metadata_items
from poolkeeper.backends.protocol import Host
from poolkeeper.backends.provider import Context
from poolkeeper.jobs.pool import Pool

_LOST_WRITES_TO_REPORT = 3


class _BodyInputs(NamedTuple):
    """The inputs of the pool's request body, which is built again only when one of them changes."""

    spec: PoolSpec
    node: Resources
    next_node: Resources | None
    secrets: Secrets


class PoolProvisioner:
    """Writes a Batch pool's settings and ownership marks, and reports writes that keep failing."""

    def __init__(self, pool: Pool, status: AzureStatus, scaler: PoolScaler, host: Host, context: Context) -> None:
        self._pool = pool
        self._status = status
        self._scaler = scaler
        self._host = host
        self._installation = marks.of_installation(context.installation, pool.namespace)
        self._lost_writes = 0
        self._wanted: Json = {}
        self._wanted_for: _BodyInputs | None = None

    @property
    def _azure(self) -> AzureSpec:
        assert self._pool.spec.azure
        return self._pool.spec.azure

    def wanted(self, secrets: Secrets) -> Json:
        """Return the settings that the Batch pool should have. Empty for an adopted pool, and in Observe mode."""
        pool = self._pool
        if pool.spec.scaling.mode == "Observe" or self._azure.pool_id:
            return {}
        if (inputs := _BodyInputs(pool.spec, pool.node, pool.next_node, secrets)) != self._wanted_for:
            self._wanted = pool_body.build(pool, self._azure, secrets)
            self._wanted_for = inputs
        return self._wanted

    async def create(self, api: Api, wanted: Json, formula: str) -> None:
        status = self._status
        pool_id = wanted["id"]
        if self._azure.subnet_id and "accountKey" in (api.login.secret or {}):
            message = "Azure makes a pool with a subnetId only for a service principal or a workload identity"
            raise Problem(
                Reason.INVALID_SPEC,
                f"{message}, and credentialsSecret holds a shared key; "
                "give it tenantId, clientId and clientSecret instead",
            )
        with self._scaler.changing(formula=True):
            created = await _create(api, self._azure, wanted, formula, self._installation)
        self._record_write(
            pool_id, created, "refuses to create it because it exists, yet can't find it; the operator keeps trying"
        )
        if created and status.pool_id:
            self._host.event(
                Cause(Reason.DRIFT_REPAIRED, f"Batch pool {pool_id} had been deleted, so the operator created it again")
            )
        status.pool_id = pool_id
        status.formula = None
        status.removing_nodes = None
        self._warn_of_size(wanted)
        self._host.wake()

    async def adopt(self, api: Api, actual: Json) -> None:
        self._status.original = self._status.original or ownership.original_scaling(actual)
        await self._host.save_pool()
        await self.mark(api, actual, marks.of_owner(self._pool))

    async def update_node_settings(self, api: Api, wanted: Json, actual: Json) -> None:
        with self._scaler.changing():
            await _update_node_settings(api, wanted, actual)
        self._warn_of_size(wanted)
        self._host.wake()

    async def update_live_settings(self, api: Api, wanted: Json, actual: Json) -> None:
        with self._scaler.changing():
            await _update_live_settings(api, wanted, actual)

    async def mark(self, api: Api, actual: Json, ours: Mapping[str, str]) -> None:
        with self._scaler.changing():
            landed = await ownership.mark(api, actual, ours)
        self._record_write(
            actual["id"],
            landed,
            "keeps answering 412 (changed meanwhile); stop any other client that keeps editing the pool",
        )
        self._host.wake()

    async def mark_installation(self, api: Api, actual: Json) -> None:
        """Mark a pool that an earlier release or installation created. A lost race is retried in the next pass."""
        if not self._azure.pool_id and not self._installation.items() <= metadata(actual).items():
            with self._scaler.changing():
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

    def _record_write(self, pool_id: str, landed: bool, why_not: str) -> None:
        """A write can lose a race with another client's, so only several losses in a row are reported."""
        self._lost_writes = 0 if landed else self._lost_writes + 1
        if self._lost_writes >= _LOST_WRITES_TO_REPORT:
            raise Problem(Reason.CLOUD_REJECTED, f"Batch pool {pool_id} can't be written: Azure {why_not}")


async def _create(api: Api, azure: AzureSpec, wanted: Json, formula: str, installation: Mapping[str, str]) -> bool:
    """Return False if Azure says that the pool exists. `installation` holds the marks that say who created it."""
    entries = {**metadata(wanted), **installation}
    if azure.identity:
        # Resource Manager makes an empty pool. Without digests, later passes see its settings as changed and send them.
        entries = {name: value for name, value in entries.items() if name not in (LIVE_DIGEST, NODE_DIGEST)}
        return await api.client.create_pool_with_identity(azure, wanted | {"metadata": metadata_items(entries)})
    return await api.client.create_pool(wanted | autoscale_fields(formula) | {"metadata": metadata_items(entries)})


def autoscale_fields(formula: str) -> Json:
    return {"enableAutoScale": True, "autoScaleFormula": formula, "autoScaleEvaluationInterval": EVALUATION_INTERVAL}


def live_settings_differ(wanted: Json, actual: Json) -> bool:
    def texts(body: Json) -> set[tuple[str | None, str]]:
        start_command = (body.get("startTask") or {}).get("commandLine", "")
        # Azure may trim what it stores.
        pairs = [(None, start_command), *metadata(body).items()]
        return {(name, str(text).strip()) for name, text in pairs if name != NODE_DIGEST}

    return not texts(wanted) <= texts(actual)


def node_settings_differ(wanted: Json, actual: Json) -> bool:
    return (
        metadata(wanted)[NODE_DIGEST] != metadata(actual).get(NODE_DIGEST)
        or wanted["vmSize"].lower() != actual.get("vmSize", "").lower()
        or wanted["taskSlotsPerNode"] != actual.get("taskSlotsPerNode", 1)
    )


async def _update_live_settings(api: Api, wanted: Json, actual: Json) -> None:
    entries = metadata(actual) | {name: value for name, value in metadata(wanted).items() if name != NODE_DIGEST}
    body: Json = {"applicationPackageReferences": []}
    body |= {key: wanted[key] for key in pool_body.LIVE_FIELDS if key in wanted}
    await api.client.replace_pool_properties(wanted["id"], body | {"metadata": metadata_items(entries)})


async def _update_node_settings(api: Api, wanted: Json, actual: Json) -> None:
    entries = metadata(actual) | {NODE_DIGEST: metadata(wanted)[NODE_DIGEST]}
    # A field that is left out stays as it is, so what the spec no longer has must be sent empty.
    body: Json = {key: type(actual[key])() for key in ("mountConfiguration", "networkConfiguration") if actual.get(key)}
    body |= {key: wanted[key] for key in pool_body.NODE_FIELDS if key in wanted}
    await api.client.update_pool(wanted["id"], body | {"metadata": metadata_items(entries)})
