import itertools

import pytest

from poolkeeper.api.pool_status import NodeCounts, PoolNodes
from poolkeeper.backends.azure.autoscale import ADVICE_LIFETIME, DeadNodes, FormulaBuilder
from poolkeeper.planning.autoscaling import Scaler
from poolkeeper.planning.pace import Pace
from tests.support.builders import make_job, make_pool, observed, snapshots


def when_short(capacity_by_minute, tasks=1000, most_dedicated=16):
    """The dedicated target by the minute, on a pool of 16 where spot delivers at once what it has."""
    pool = make_pool("azure", maxNodes=16, spot={"fallback": "WhenShort", "maxDedicatedNodes": most_dedicated})
    scaler, jobs, asked, dedicated = Scaler(pool.status, Pace()), snapshots(make_job(tasks, cpu=4)), 0, [0]
    for minute, capacity in enumerate(capacity_by_minute):
        spot = min(asked, capacity)
        target = scaler.decide(pool, observed(pool, dedicated[-1], spot, spot_missing=asked - spot), jobs, minute * 60)
        assert target.spot + target.dedicated <= 16
        asked = target.spot
        dedicated.append(target.dedicated)
    return dedicated[1:]


def changes(series):
    return [value for value, _ in itertools.groupby(series)]


def test_a_short_dip_buys_nothing():
    assert changes(when_short(([16] * 5 + [0] * 9) * 5)) == [0]


def test_a_lasting_shortage_is_covered_and_the_cover_leaves_when_spot_is_back():
    assert changes(when_short([0] * 60 + [16] * 60, tasks=8)) == [0, 8, 0]
    assert changes(when_short([0] * 60 + [16] * 60)) == [0, 15, 12, 0]


@pytest.mark.parametrize("capacity", [0, 1, 5, 12, 15])
def test_a_steady_shortage_does_not_flap(capacity):
    assert changes(when_short([capacity] * 600))[1:] == [15 - capacity] * (capacity < 15)


def test_spot_that_blinks_does_not_release_the_cover():
    assert changes(when_short([0] * 20 + ([16] * 3 + [0] * 3) * 20, tasks=8)) == [0, 8]


def test_the_cover_stops_at_max_dedicated_nodes():
    assert max(when_short([0] * 60, most_dedicated=3)) == 3


def test_advice_is_sent_again_only_for_news_or_before_it_lapses():
    pool, adviser = make_pool("azure"), FormulaBuilder(Pace())
    busy, idle = (
        Scaler(pool.status, Pace()).decide(pool, observed(pool), jobs, 0) for jobs in (snapshots(make_job()), [])
    )

    def is_new(target, slots, now):
        before, adviser.applied = adviser.applied, adviser.propose(pool.spec, 4, target, slots, now).advice
        return adviser.applied != before

    assert not is_new(idle, None, 0)
    assert is_new(busy, 2, 0)
    assert not is_new(busy, 2.2, 60)
    assert is_new(busy, 1.9, 120)
    assert is_new(busy, 1.9, 121 + ADVICE_LIFETIME / 2)
    assert is_new(idle, None, 2000)
    assert not is_new(idle, None, 99_000)


def test_broken_nodes_are_never_paid_for_longer_than_two_minutes():
    dead, broken, removals = DeadNodes(Pace()), PoolNodes(spot=NodeCounts(unusable=1)), []
    for minute in range(12):
        if dead.are_due(broken, minute * 60):
            dead.removed()
            removals.append(minute)
    assert removals == [2, 5, 8, 11]


@pytest.mark.parametrize(("at_quota", "minutes"), [(False, 10), (True, 1)])
def test_preempted_nodes_get_time_to_come_back_unless_they_may_hold_the_quota(at_quota, minutes):
    dead, preempted = DeadNodes(Pace()), PoolNodes(spot=NodeCounts(preempted=1))
    assert next(minute for minute in range(20) if dead.are_due(preempted, minute * 60, at_quota=at_quota)) == minutes


@pytest.mark.parametrize(
    ("spot", "at_quota", "minutes"),
    [(NodeCounts(preempted=1), False, 30), (NodeCounts(preempted=1), True, 3), (NodeCounts(unusable=1), False, 6)],
)
def test_dead_nodes_stay_three_times_as_long_while_a_formula_waits(spot, at_quota, minutes):
    dead, nodes = DeadNodes(Pace()), PoolNodes(spot=spot)
    due = (minute for minute in range(60) if dead.are_due(nodes, minute * 60, formula_waits=True, at_quota=at_quota))
    assert next(due) == minutes
