"""Connects the real backend of each pool to an in-memory cloud of its own."""

from collections.abc import Mapping
from dataclasses import replace

from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.units import Resources
from poolkeeper.backends.output import OutputReader
from poolkeeper.backends.protocol import Backend, Host
from poolkeeper.backends.provider import Context, Provider, SecretReader
from poolkeeper.backends.registry import PROVIDERS
from poolkeeper.jobs.pool import Billing, Pool, Traits
from poolkeeper.simulation.cloud import Cloud
from poolkeeper.simulation.manifests import OWN_MACHINES


class ProviderByPool(Provider):
    """A provider that passes each pool on to the provider of that pool's in-memory cloud."""

    def __init__(self, clouds: Mapping[str, Cloud]) -> None:
        """`clouds` are by the pool's name."""
        self._clouds = clouds

    def traits(self, spec: PoolSpec) -> Traits:
        """Simulated tasks keep their checkpoints in memory, so every pool has storage enough."""
        is_own = spec.azure is not None and spec.azure.vm_size == OWN_MACHINES
        traits = replace(PROVIDERS[spec.backend].traits(spec), brings_storage=True)
        return replace(traits, boots=False, billing=Billing.TRIES) if is_own else traits

    def node_size_from_spec(self, spec: PoolSpec) -> Resources:
        return PROVIDERS[spec.backend].node_size_from_spec(spec)

    async def open(self, pool: Pool, host: Host, context: Context) -> Backend:
        return await self._clouds[pool.name].provider().open(pool, host, context)

    async def open_output(self, pool: Pool, secret: SecretReader, context: Context) -> OutputReader:
        return await self._clouds[pool.name].provider().open_output(pool, secret, context)
