"""Looks up a VM size in Azure's Retail Prices, which need no login."""

import re
import ssl
from collections.abc import Sequence
from functools import partial

import aiohttp

from poolkeeper.api.conditions import Problem, Reason, timestamp
from poolkeeper.backends.azure.wire import Json
from poolkeeper.backends.price_cache import PriceCache
from poolkeeper.backends.provider import Context, NodePrices, SecretReader
from poolkeeper.jobs.pool import Pool

_API_VERSION = "2023-01-01-preview"
_FIELDS = (
    "armSkuName",
    "skuName",
    "productName",
    "type",
    "unitOfMeasure",
    "currencyCode",
    "retailPrice",
    "effectiveStartDate",
)
_WINDOWS = re.compile(r"\bWin(dows)?\b")


class RetailPrices:
    """The `PriceSource` of Azure."""

    def __init__(self) -> None:
        self._cache: PriceCache[list[Json]] = PriceCache()

    def machine(self, pool: Pool) -> str | None:
        vm_size = _vm_size(pool)
        if vm_size is None:
            return None
        return f"{vm_size} with {'Windows' if _runs_windows(pool) else 'Linux'} in {_region(pool)}"

    async def look_up(self, pool: Pool, secret: SecretReader, context: Context) -> NodePrices:
        region = _region(pool)
        key = (context.settings.azure_prices_endpoint, region)
        rows = await self._cache.get(key, partial(_download, region, context), context)
        prices = node_prices(rows, _vm_size(pool) or "", _runs_windows(pool), context.clock.now())
        if prices is None:
            raise Problem(Reason.PRICES_UNAVAILABLE, f"Azure lists no price for {self.machine(pool)}")
        return prices


def _vm_size(pool: Pool) -> str | None:
    """The size of the VMs that are being paid for, which differs from the spec's while a change waits."""
    assert pool.spec.azure
    actual = pool.status.azure.vm_size if pool.status.azure else None
    vm_size = actual or pool.spec.azure.vm_size
    return vm_size.lower() if vm_size else None


def _region(pool: Pool) -> str:
    assert pool.spec.azure
    return pool.spec.azure.host.split(".")[1]


def _runs_windows(pool: Pool) -> bool:
    assert pool.spec.azure
    return "windows" in pool.spec.azure.image.node_agent_sku


def node_prices(rows: Sequence[Json], vm_size: str, is_windows: bool, now: float) -> NodePrices | None:
    """A size also has rows for reservations, test subscriptions, Cloud Services, Low Priority and free hours."""
    current = [
        row
        for row in rows
        if row["armSkuName"].lower() == vm_size.lower()
        and (row["type"], row["unitOfMeasure"], row["currencyCode"]) == ("Consumption", "1 Hour", "USD")
        and row["productName"].startswith("Virtual Machines")
        and bool(_WINDOWS.search(row["productName"])) == is_windows
        and not row["skuName"].endswith(" Low Priority")
        and row["retailPrice"] > 0
        and row["effectiveStartDate"] <= timestamp(now)
    ]
    current.sort(key=lambda row: (row["effectiveStartDate"], row["retailPrice"]))
    latest = {row["skuName"].endswith(" Spot"): float(row["retailPrice"]) for row in current}
    if False not in latest:
        return None
    return NodePrices(spot=latest.get(True), dedicated=latest[False])


async def _download(region: str, context: Context) -> list[Json]:
    """Reads the whole region, since Batch spells a size's name in any case, and the service's filter is exact."""
    settings = context.settings
    wanted = f"serviceName eq 'Virtual Machines' and priceType eq 'Consumption' and armRegionName eq '{region}'"
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=settings.cloud_ca_file))
    timeout = aiohttp.ClientTimeout(total=context.pace.call_timeout)
    rows: list[Json] = []
    try:
        async with aiohttp.ClientSession(connector=connector, timeout=timeout, trust_env=True) as session:
            while True:
                query = {"api-version": _API_VERSION, "$filter": wanted, "$skip": str(len(rows))}
                url = f"{settings.azure_prices_endpoint}/api/retail/prices"
                async with session.get(url, params=query, raise_for_status=True) as response:
                    page = await response.json()
                rows += ({field: row[field] for field in _FIELDS} for row in page["Items"])
                if not (page["Items"] and page.get("NextPageLink")):
                    return rows
    except aiohttp.ClientResponseError as error:
        raise Problem(Reason.PRICES_UNAVAILABLE, f"Azure's price list answered with status {error.status}") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        message = f"can't reach {settings.azure_prices_endpoint} ({type(error).__name__})"
        raise Problem(Reason.PRICES_UNAVAILABLE, message) from None
