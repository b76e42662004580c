"""Serves the SKUs of Compute Engine in the Billing Catalog. Unless a test gives its own, the prices are made up."""

from poolkeeper.sandbox.google.behaviour import EmulatorState
from poolkeeper.sandbox.google.compute import Json
from poolkeeper.sandbox.google.wire import RpcError

# The real service has pages of 5,000.
_PAGE_ROWS = 10
_SPOT_SHARE = 0.3
_REGIONS = [
    *(f"europe-west{number}" for number in (1, 2, 3, 4)),
    *("europe-north1", "us-central1", "us-east1", "us-east4", "us-west1", "asia-southeast1"),
]
_FAMILIES = ("N1 Predefined", "N2", "N2D AMD", "N4", "E2", "C3", "G2", "A2")
_GPUS = {"Nvidia Tesla T4": 0.4, "Nvidia L4": 0.6, "Nvidia Tesla A100": 3.0}


def list_skus(emulator_state: EmulatorState, page_token: str) -> Json:
    behaviour = emulator_state.behaviour
    if not behaviour.billing_api_enabled:
        raise RpcError("PERMISSION_DENIED", "Cloud Billing API has not been used in this project, or it is disabled.")
    skus = _made_up_skus() if behaviour.skus is None else behaviour.skus
    start = int(page_token or 0)
    end = start + _PAGE_ROWS
    return {"skus": skus[start:end], "nextPageToken": str(end) if end < len(skus) else ""}


def _made_up_skus() -> list[Json]:
    skus = []
    for family in _FAMILIES:
        for part, unit, price in (("Core", "h", 0.034), ("Ram", "GiBy.h", 0.004)):
            description = f"{family} Instance {part} running in Sandbox"
            skus.append(_sku(description, "OnDemand", unit, price))
            skus.append(_sku(f"Spot Preemptible {description}", "Preemptible", unit, price * _SPOT_SHARE))
    for gpu, price in _GPUS.items():
        skus.append(_sku(f"{gpu} GPU running in Sandbox", "OnDemand", "h", price))
        on_spot = f"{gpu} GPU attached to Spot Preemptible VMs running in Sandbox"
        skus.append(_sku(on_spot, "Preemptible", "h", price * _SPOT_SHARE))
    return skus


def _sku(description: str, usage_type: str, unit: str, price: float) -> Json:
    units, nanos = divmod(round(price * 10**9), 10**9)
    rate = {"startUsageAmount": 0, "unitPrice": {"currencyCode": "USD", "units": str(units), "nanos": nanos}}
    return {
        "description": description,
        "category": {"serviceDisplayName": "Compute Engine", "resourceFamily": "Compute", "usageType": usage_type},
        "serviceRegions": _REGIONS,
        "pricingInfo": [{"pricingExpression": {"usageUnit": unit, "tieredRates": [rate]}}],
    }
