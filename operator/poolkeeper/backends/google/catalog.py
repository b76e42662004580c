"""Looks up a machine type in Google's Billing Catalog, with the pool's credentials."""

import asyncio
import contextlib
import importlib

from poolkeeper.backends.google import machines, skus
from poolkeeper.backends.google.connection import read_secret
from poolkeeper.backends.google.order import google_of
from poolkeeper.backends.price_cache import PriceCache
from poolkeeper.backends.provider import Context, NodePrices, SecretReader
from poolkeeper.jobs.pool import Pool


class BillingCatalog:
    """The `PriceSource` of Google."""

    def __init__(self) -> None:
        self._cache: PriceCache[list[skus.Sku]] = PriceCache()

    def machine(self, pool: Pool) -> str:
        return machines.description(pool.spec)

    async def look_up(self, pool: Pool, secret: SecretReader, context: Context) -> NodePrices:
        # The SDK takes a second to import, which the other pools shouldn't wait for.
        await asyncio.to_thread(importlib.import_module, "poolkeeper.backends.google.sdk.client")
        from poolkeeper.backends.google.sdk.client import connect

        google = google_of(pool.spec)
        async with contextlib.AsyncExitStack() as stack:
            client = await connect(pool, await read_secret(pool, secret, context), context)
            stack.push_async_callback(client.close)
            key = (context.settings.google_billing_endpoint, google.region)
            listed = await self._cache.get(key, client.list_skus, context)
            machine = machines.named(google.machine_type) or await client.read_machine(google.machine_type)
        machine = machines.with_attached_gpus(machine, pool.spec)
        return skus.node_prices(listed, google.machine_type, machine, google.gpu_type)
