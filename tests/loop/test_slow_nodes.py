"""Pods whose nodes take minutes to come, as from a cluster's autoscaler, or don't come at all."""

import asyncio

import pytest

from poolkeeper.api import names
from poolkeeper.simulation.trace import Trace
from tests.support.bills import PRICES
from tests.support.priced_rig import MINUTE, NO_SPOT, PLENTY, PricedRig
from tests.support.rig import on_virtual_time

pytestmark = pytest.mark.long
SPLITS = pytest.mark.parametrize(("pools", "nodes"), [("a", 4), ("ab", 2), ("abcd", 1)])


def after_waiting(rig, minutes):
    """Every pod needs a new node, whose order is withdrawn if the pod is."""
    first_seen = {}

    def has_waited(pod):
        return rig.clock.now() - first_seen.setdefault(pod["metadata"]["uid"], rig.clock.now()) > minutes * MINUTE

    return has_waited


@SPLITS
@on_virtual_time
async def test_a_job_goes_back_to_dedicated_pods_after_they_found_no_node_for_a_while(pools, nodes):
    async with PricedRig("kubernetes", NO_SPOT) as rig:
        rig.add_pools(pools, nodes)
        shortage_ends = rig.clock.now() + 40 * MINUTE
        rig.cloud.has_dedicated_node_for = lambda _: rig.clock.now() > shortage_ends
        await rig.succeeded(rig.submit("job", pools, 12, 30, finishWithin="170m"), 170 * MINUTE)


@SPLITS
@on_virtual_time
async def test_a_dedicated_pod_waits_for_a_node_that_is_slow_to_come(pools, nodes):
    async with PricedRig("kubernetes", NO_SPOT) as rig:
        rig.add_pools(pools, nodes)
        rig.cloud.has_dedicated_node_for = after_waiting(rig, 5)
        await rig.succeeded(rig.submit("job", pools, 12, 30, finishWithin="170m"), 170 * MINUTE)


@on_virtual_time
async def test_dedicated_pods_go_on_waiting_when_no_pool_has_a_node():
    async with PricedRig("kubernetes", NO_SPOT) as rig:
        rig.add_pools("ab", 2)
        rig.cloud.has_dedicated_node_for = after_waiting(rig, 15)
        await rig.succeeded(rig.submit("job", "ab", 4, 30, finishWithin="60m"), 90 * MINUTE)


@pytest.mark.parametrize(("node_minutes", "job_minutes"), [(7, 60), (15, 120)])
@on_virtual_time
async def test_the_only_task_of_a_job_does_not_hop_between_pools_for_ever(node_minutes, job_minutes):
    async with PricedRig("kubernetes", PLENTY) as rig:
        rig.add_pools("ab", 2)
        rig.cloud.has_spot_node_for = after_waiting(rig, node_minutes)
        await rig.succeeded(rig.submit("job", "ab", 1, 10), job_minutes * MINUTE)


@on_virtual_time
async def test_the_only_dedicated_pod_of_a_job_waits_longer_each_time():
    async with PricedRig("kubernetes", NO_SPOT) as rig:
        rig.add_pools("ab", 2)
        rig.cloud.has_dedicated_node_for = after_waiting(rig, 15)
        await rig.succeeded(rig.submit("job", "ab", 1, 30, finishWithin="40m"), 90 * MINUTE)


@pytest.mark.parametrize(("pools", "nodes"), [("a", 4), ("ab", 2)])
@on_virtual_time
async def test_a_deadline_buys_nothing_while_spot_nodes_take_their_usual_time(pools, nodes):
    async with PricedRig("kubernetes", PLENTY) as rig:
        rig.add_pools(pools, nodes)
        rig.cloud.has_spot_node_for = after_waiting(rig, 4)
        await rig.succeeded(rig.submit("job", pools, 16, 30, finishWithin="200m"), 200 * MINUTE)
        assert rig.cloud.bill == pytest.approx(16 / 2 * PRICES["spot"])


@pytest.mark.parametrize(("pools", "nodes"), [("a", 8), ("ab", 4)])
@on_virtual_time
async def test_work_returns_to_spot_nodes_that_take_longer_than_was_assumed(pools, nodes):
    async with PricedRig("kubernetes", PLENTY) as rig:
        rig.add_pools(pools, nodes)
        rig.cloud.has_spot_node_for = after_waiting(rig, 6)
        await rig.succeeded(rig.submit("job", pools, 48, 30, finishWithin="270m"), 270 * MINUTE)
        on_dedicated = (2 * rig.cloud.bill - 48 * PRICES["spot"]) / (PRICES["dedicated"] - PRICES["spot"])
        assert on_dedicated < 24


@pytest.mark.parametrize("pools_without_dedicated", ["", "a"])
@on_virtual_time
async def test_a_job_of_two_slots_uses_both_for_dedicated_pods_when_spot_is_short(pools_without_dedicated):
    async with PricedRig("kubernetes", NO_SPOT) as rig:
        rig.add_pools("ab", 4, fallback="WhenShort")

        def has_node(pod):
            return pod["metadata"]["labels"][names.POOL_LABEL] not in pools_without_dedicated

        rig.cloud.has_dedicated_node_for = has_node
        # One at a time, the tasks would take 180 minutes.
        await rig.succeeded(rig.submit("job", "ab", 6, 30, parallelism=2), 160 * MINUTE)


@on_virtual_time
async def test_a_job_whose_cap_pays_for_one_task_leaves_spot_although_that_task_moves_between_pools():
    async with PricedRig("kubernetes", NO_SPOT) as rig:
        rig.add_pools("ab", 2, fallback="WhenShort")
        await rig.succeeded(rig.submit("job", "ab", 1, 30, maxCost=PRICES["dedicated"] * 0.7), 60 * MINUTE)


@on_virtual_time
async def test_a_job_that_runs_nothing_shows_why_its_pod_waits():
    async with PricedRig("kubernetes", Trace(20 * MINUTE, (9, 0, 0, 0))) as rig:
        rig.add_pools("ab", 2)
        job = rig.submit("job", "ab", 1, 30)
        await asyncio.sleep(22 * MINUTE)
        assert rig.condition(job, "Admitted")["reason"] == "Unschedulable"
