"""Serves Retail Prices. Unless a test gives rows of its own, the prices are made up."""

import re

from aiohttp import web

from poolkeeper.sandbox.azure.behaviour import AzureBehaviour
from poolkeeper.sandbox.azure.wire import Json, ServiceError

PAGE_ROWS = 1000
_PRICE_OF_A_CORE = 0.05
_SPOT_SHARE = 0.3
_SERIES = ("D{}s_v3", "D{}s_v5", "D{}ds_v5", "D{}ads_v5", "E{}ds_v5", "F{}s_v2")
_CORES = (2, 4, 8, 16, 32, 48, 64)
# A filter's name for a field, where the reply has another.
_FIELD_NAMES = {"priceType": "type"}


def list_prices(behaviour: AzureBehaviour, request: web.Request) -> web.Response:
    wanted = {}
    for clause in request.query.get("$filter", "").split(" and "):
        if not (found := re.fullmatch(r"(\w+) eq '([^']*)'", clause)):
            raise ServiceError(400, "BadRequest", "Invalid OData parameters supplied")
        wanted[_FIELD_NAMES.get(found[1], found[1])] = found[2]
    rows = behaviour.retail_prices
    if rows is None:
        rows = _made_up_rows(wanted.get("armRegionName", "westeurope"))
    matching = [row for row in rows if wanted.items() <= row.items()]
    start = int(request.query.get("$skip", 0))
    end = start + PAGE_ROWS
    next_link = str(request.url.update_query({"$skip": end})) if end < len(matching) else None
    items = matching[start:end]
    return web.json_response({"BillingCurrency": "USD", "Items": items, "Count": len(items), "NextPageLink": next_link})


def _made_up_rows(region: str) -> list[Json]:
    return [
        {
            "currencyCode": "USD",
            "retailPrice": round(cores * _PRICE_OF_A_CORE * share * licence, 6),
            "armRegionName": region,
            "effectiveStartDate": "2021-11-01T00:00:00Z",
            "productName": f"Virtual Machines {series.format('').replace('_', '')} Series{system}",
            "skuName": f"Standard_{series.format(cores)}{capacity}",
            "serviceName": "Virtual Machines",
            "unitOfMeasure": "1 Hour",
            "type": "Consumption",
            "armSkuName": f"Standard_{series.format(cores)}",
        }
        for series in _SERIES
        for cores in _CORES
        for capacity, share in (("", 1), (" Spot", _SPOT_SHARE), (" Low Priority", 0.2))
        for system, licence in (("", 1), (" Windows", 2))
    ]
