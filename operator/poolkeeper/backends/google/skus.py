"""Adds up a machine's price from the SKUs of Google's Billing Catalog, which prices cores, memory and GPUs apart."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.units import Resources
from poolkeeper.backends.provider import NodePrices

# These have parts that the sum would miss, such as local SSDs or a premium, or they are priced as a whole.
_NOT_A_SUM = re.compile(r"^(a2-ultragpu|a[34]x?|g[14]|f1|m2|z3|e2-(micro|small|medium))\b|-(\w*lssd|ext|metal)\b")
# A SKU's family is only in its description. Other families are described as "N2 Instance" or "N2D AMD Instance".
_FAMILY_WORDS = {
    "n1": "N1 Predefined Instance",
    "c2": "Compute optimized( Instance)?",
    "m1": "Memory-optimized Instance",
    "m3": "M3 Memory-optimized Instance",
}
_BUILT_IN_GPUS = {"a2": "nvidia-tesla-a100", "g2": "nvidia-l4"}
_BYTES_IN_UNIT = {"GiBy.h": 2**30, "GBy.h": 10**9}


class Sku(NamedTuple):
    """The hourly price of one core, one GPU or one byte of memory."""

    description: str
    is_spot: bool
    price: float

    @classmethod
    def of(cls, row: Mapping[str, Any], region: str) -> "Sku | None":
        """None for a row that is about something else, or that has no price in US dollars."""
        usage = row["category"]["usageType"]
        if row["category"]["resourceFamily"] != "Compute" or usage not in ("OnDemand", "Preemptible"):
            return None
        if region not in row["serviceRegions"] or not row.get("pricingInfo"):
            return None
        pricing = row["pricingInfo"][0]["pricingExpression"]
        unit = pricing["usageUnit"]
        if not pricing.get("tieredRates") or unit not in ("h", *_BYTES_IN_UNIT):
            return None
        money = pricing["tieredRates"][-1]["unitPrice"]
        price = int(money.get("units", 0)) + money.get("nanos", 0) / 1e9
        if money["currencyCode"] != "USD" or price <= 0:
            return None
        return cls(row["description"], usage == "Preemptible", price / _BYTES_IN_UNIT.get(unit, 1))


def node_prices(skus: Sequence[Sku], machine_type: str, machine: Resources, gpu_type: str | None) -> NodePrices:
    """`machine` is the whole VM, with its GPUs."""
    if _NOT_A_SUM.search(machine_type):
        raise Problem(Reason.PRICES_UNAVAILABLE, f"{machine_type} is not priced by its cores, memory and GPUs alone")
    family_words = _family_words(machine_type)
    amounts = {
        f"(Spot Preemptible )?{family_words} Core running in ": machine.cores,
        f"(Spot Preemptible )?{family_words} Ram running in ": machine.memory,
    }
    if machine.gpu:
        gpu_type = _BUILT_IN_GPUS.get(machine_type.partition("-")[0], gpu_type)
        if gpu_type is None:
            raise Problem(Reason.PRICES_UNAVAILABLE, "the type of the pool's GPUs is not known")
        amounts[f"{gpu_type.replace('-', ' ')} GPU (running in|attached to) "] = machine.gpu
    dedicated = _total(skus, amounts, is_spot=False)
    if dedicated is None:
        raise Problem(Reason.PRICES_UNAVAILABLE, f"Google lists no price for {machine_type} in this region")
    return NodePrices(_total(skus, amounts, is_spot=True), dedicated)


def _family_words(machine_type: str) -> str:
    family = machine_type.partition("-")[0]
    if family == "custom" or machine_type.startswith("n1-custom"):
        return "Custom Instance"
    custom = " Custom" if "-custom-" in machine_type else ""
    return _FAMILY_WORDS.get(family, f"{family}( AMD| Arm)?{custom} Instance")


def _total(skus: Sequence[Sku], amounts: Mapping[str, float], is_spot: bool) -> float | None:
    """`amounts` has a pattern for each part's description. None unless every part has a price."""
    total = 0.0
    for pattern, amount in amounts.items():
        prices = [
            sku.price for sku in skus if sku.is_spot == is_spot and re.match(pattern, sku.description, re.IGNORECASE)
        ]
        if not prices:
            return None
        total += amount * max(prices)
    return round(total, 9)
