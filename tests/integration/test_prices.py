"""A cloud pool without `prices` looks them up. Each test has a region of its own, since the operator caches lists."""

import asyncio
import json

import pytest

from poolkeeper.sandbox.azure import price_routes
from tests.support.cluster import JOB, POOL, eventually
from tests.support.shared_data import shared_data

pytestmark = pytest.mark.long
LONG_AGO = "2020-01-01T00:00:00Z"


def in_region(region):
    return {"endpoint": f"https://myaccount.{region}.batch.azure.com"}


def price_notice(status):
    notices = status.get("notices", [])
    return next((notice["message"] for notice in notices if notice["reason"] == "PricesUnavailable"), "")


async def listed(kube, holds=bool):
    return (await kube.until(POOL, "pool", lambda status: holds(status.get("prices", {}))))["prices"]


async def test_real_rows_are_read_across_pages_and_follow_the_vm_size(kube, azure, monkeypatch):
    azure.behaviour.retail_prices = json.loads(shared_data("prices/azure-retail-francecentral.json").read_text())
    monkeypatch.setattr(price_routes, "PAGE_ROWS", 100)
    await kube.pool("azure", azure=in_region("francecentral") | {"vmSize": "Standard_D8ds_v5"})
    prices = await listed(kube)
    assert (prices["spot"], prices["dedicated"]) == (0.2112, 0.528)
    assert azure.calls["list_prices"] > 1
    await kube.edit(POOL, "pool", azure={"vmSize": "Standard_D8s_v4"})
    await listed(kube, lambda prices: prices.get("dedicated") == 0.448)
    await kube.edit(POOL, "pool", prices={"spot": 1, "dedicated": 2})
    await kube.until(POOL, "pool", lambda status: "prices" not in status)


async def test_a_cap_waits_for_prices_and_time_without_them_is_not_free(kube, google, tasks):
    google.behaviour.billing_api_enabled = False
    await kube.pool("google", google={"region": "europe-north1"})
    await kube.job("capped", maxCost=100)
    await kube.job("early", tasks.gate())
    assert "gcloud services enable cloudbilling" in await kube.shows(JOB, "capped", "Admitted", "PricesMissing")
    await kube.until(POOL, "pool", lambda status: "no cost is counted" in price_notice(status))
    assert "cost" not in (await kube.running(1, "early")).get("usage", {})
    await asyncio.sleep(1)
    google.behaviour.billing_api_enabled = True
    capped = (await kube.succeeded("capped"))["usage"]
    assert capped["cost"] > 0 and "costIsPartial" not in capped
    tasks.open()
    assert (await kube.succeeded("early"))["usage"]["costIsPartial"]
    assert "Cost: more than " in (await kube.poolkeeper("status", "early"))[1]

    async def usage_warns():
        return "Warning: the cost is too low" in (await kube.poolkeeper("usage"))[1]

    await eventually(usage_warns)
    assert not price_notice(await kube.status(POOL, "pool"))


async def test_old_prices_outlast_a_failure_and_new_ones_leave_the_past_alone(kube, azure, operator):
    await kube.pool("azure", azure=in_region("swedencentral"), scaling={"scaleDownAfter": "0s"})
    await kube.job(maxCost=100)
    await kube.succeeded()
    idle = await kube.until(POOL, "pool", lambda status: not status["cost"].keys() & {"spotNodes", "recentJobs"})
    await operator.stop()
    cost = (await kube.status(JOB, "job"))["usage"]["cost"]
    assert cost > 0 and idle["prices"]["spot"] == 0.06

    await kube.patch(POOL, "pool/status", {"status": {"prices": {"time": LONG_AGO, "spot": 6, "dedicated": 20}}})
    azure.behaviour.retail_prices = []
    await operator.start()
    status = await kube.until(POOL, "pool", price_notice)
    assert f"the prices of {LONG_AGO} stay in use" in price_notice(status) and status["prices"]["spot"] == 6

    azure.behaviour.retail_prices = None
    await listed(kube, lambda prices: prices["spot"] == 0.06)
    assert (await kube.status(POOL, "pool"))["cost"]["spend"] == pytest.approx(idle["cost"]["spend"])
    assert (await kube.status(JOB, "job"))["usage"]["cost"] == cost
