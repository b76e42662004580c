"""The registry's entry for Google Batch."""

import asyncio
import importlib

from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.units import Resources
from poolkeeper.backends.google import machines
from poolkeeper.backends.google.backend import GoogleBackend
from poolkeeper.backends.google.client import ConnectGoogle, GoogleClient
from poolkeeper.backends.google.connection import read_secret
from poolkeeper.backends.google.inventory import GoogleInventory
from poolkeeper.backends.google.order import google_of
from poolkeeper.backends.google.output import GoogleOutput
from poolkeeper.backends.output import OutputReader
from poolkeeper.backends.protocol import Backend, Host
from poolkeeper.backends.provider import Context, Inventory, PriceSource, Provider, SecretReader
from poolkeeper.backends.storage_files import WriteFile, write_if_missing
from poolkeeper.backends.vms import node_size
from poolkeeper.jobs.pool import Billing, Pool, Traits


async def connect_sdk(pool: Pool, secret: dict[str, str] | None, context: Context) -> GoogleClient:
    # The SDK takes a second to import, which the other pools shouldn't wait for.
    await asyncio.to_thread(importlib.import_module, "poolkeeper.backends.google.sdk.client")
    from poolkeeper.backends.google.sdk.client import connect

    return await connect(pool, secret, context)


class GoogleProvider(Provider):
    """Opens Google pools. A simulation passes its own `connect` and `write` in place of the real services."""

    def __init__(
        self,
        connect: ConnectGoogle = connect_sdk,
        write: WriteFile = write_if_missing,
        price_source: PriceSource | None = None,
    ) -> None:
        self.price_source = price_source
        self._connect = connect
        self._write = write

    def traits(self, spec: PoolSpec) -> Traits:
        return Traits(Billing.OWN_NODES, polled=True, boots=True, max_interruptions=google_of(spec).max_interruptions)

    def node_size_from_spec(self, spec: PoolSpec) -> Resources:
        machine = machines.named(google_of(spec).machine_type)
        if machine is not None:
            machine = machines.with_attached_gpus(machine, spec)
        return node_size(spec, machine)

    async def open(self, pool: Pool, host: Host, context: Context) -> Backend:
        return GoogleBackend(pool, host, context, self._connect, self._write)

    async def open_output(self, pool: Pool, secret: SecretReader, context: Context) -> OutputReader:
        return GoogleOutput(pool, secret, context, self._connect)

    async def open_inventory(self, pool: Pool, secret: SecretReader, context: Context) -> Inventory:
        google = google_of(pool.spec)
        client = await self._connect(pool, await read_secret(pool, secret, context), context)
        return GoogleInventory(client, google.project, google.region, context.installation)
