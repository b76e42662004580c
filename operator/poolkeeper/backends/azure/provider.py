"""The entry for Azure Batch in the registry of backends."""

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterator

from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.units import Resources
from poolkeeper.backends.azure import output, sizes
from poolkeeper.backends.azure.account import AccountAccess
from poolkeeper.backends.azure.backend import AzureBackend
from poolkeeper.backends.azure.client import AzureClient, Connect, Login
from poolkeeper.backends.azure.inventory import AzureInventory
from poolkeeper.backends.output import OutputReader
from poolkeeper.backends.protocol import Backend, Host
from poolkeeper.backends.provider import Context, Inventory, PriceSource, Provider, SecretReader
from poolkeeper.backends.storage_files import WriteFile, write_if_missing
from poolkeeper.backends.vms import node_size
from poolkeeper.jobs.pool import Billing, Pool, Traits


@contextlib.asynccontextmanager
async def _connect_with_sdk(login: Login, context: Context) -> AsyncIterator[AzureClient]:
    # The SDK takes a second to import, which other pools shouldn't wait for.
    await asyncio.to_thread(importlib.import_module, "poolkeeper.backends.azure.sdk.client")
    from poolkeeper.backends.azure.sdk.client import connect

    async with connect(login, context) as client:
        yield client


class AzureProvider(Provider):
    """Opens the backend, output reader and inventory of an Azure pool. The simulation passes its own `connect`."""

    def __init__(
        self,
        connect: Connect = _connect_with_sdk,
        write: WriteFile = write_if_missing,
        price_source: PriceSource | None = None,
    ) -> None:
        self.price_source = price_source
        self._connect = connect
        self._write = write

    def traits(self, spec: PoolSpec) -> Traits:
        return Traits(Billing.SHARED_NODES, polled=True, boots=True, has_shared_queue=True)

    def node_size_from_spec(self, spec: PoolSpec) -> Resources:
        vm_size = spec.azure.vm_size if spec.azure else None
        return node_size(spec, sizes.named(vm_size or ""))

    async def open(self, pool: Pool, host: Host, context: Context) -> Backend:
        return AzureBackend(pool, host, context, AccountAccess(pool, host.secret, self._connect, context), self._write)

    async def open_output(self, pool: Pool, secret: SecretReader, context: Context) -> OutputReader:
        return await output.open_reader(pool, secret, self._connect, context)

    async def open_inventory(self, pool: Pool, secret: SecretReader, context: Context) -> Inventory:
        assert pool.spec.azure
        access = AccountAccess(pool, secret, self._connect, context)
        return AzureInventory(pool.spec.azure.host, access, context.installation)
