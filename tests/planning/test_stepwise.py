import pytest
from hypothesis import given
from hypothesis import strategies as st

from poolkeeper.api.units import Resources
from poolkeeper.planning import stepwise
from poolkeeper.planning.autoscaling import Scaler
from poolkeeper.planning.pace import Pace
from tests.support.builders import make_job, make_pool, observed, snapshots


def pool_with(*rules, start=0, max_nodes=100, min_nodes=0, **scaling):
    bands = {"stepwise": [{"fromSupply": 0, "rules": list(rules)}]} if rules else {}
    pool = make_pool(node={"cpu": 8}, minNodes=min_nodes, maxNodes=max_nodes, scaling=bands | scaling)
    pool.status.demand, pool.status.target_nodes = start * 8, start
    return pool


def run(pool, ticks, jobs=(), scaler=None):
    """The target after each tick, on nodes that boot at once."""
    scaler, nodes, targets = scaler or Scaler(pool.status, Pace()), pool.status.target_nodes, []
    for tick in range(ticks):
        targets.append(scaler.decide(pool, observed(pool, nodes), snapshots(*jobs), tick * 10.0))
        nodes = targets[-1].nodes
    return targets


def sizes(pool, ticks, jobs=()):
    return [target.nodes for target in run(pool, ticks, jobs)]


@pytest.mark.parametrize(
    ("demand", "start", "limits", "expected"),
    [
        ("supply + 1", 1, {}, [2, 3, 4, 5]),
        ("supply - 1", 3, {}, [2, 1, 0, 0]),
        ("supply * 1.1", 1, {}, [2, 3, 4, 5]),
        ("supply * 0.95", 3, {}, [2, 1, 0, 0]),
        ("demand + 3", 1, {}, [2, 2, 3, 3]),
        ("demand - 3", 2, {}, [2, 2, 1, 1]),
        (100, 1, {"surplus": 1}, [2, 3, 4, 5]),
        (0, 3, {"backlog": 1}, [2, 1, 0, 0]),
        (10, 0, {}, [2, 2, 2, 2]),
        (10, 5, {}, [2, 2, 2, 2]),
        ("max(supply - 1, 10)", 4, {}, [3, 2, 2, 2]),
        ("supply", 3, {}, [3, 3, 3, 3]),
    ],
)
def test_small_steps_move_the_pool_and_levels_hold_it(demand, start, limits, expected):
    assert sizes(pool_with({"demand": demand}, start=start, **limits), 4) == expected


def test_demand_never_winds_up_past_the_pool():
    assert run(pool_with({"demand": "demand + 1"}, max_nodes=2), 100)[-1].demand == 16


def test_bounds_apply_while_no_rule_matches():
    assert sizes(pool_with({"when": "0", "demand": 1}, start=9, max_nodes=4), 1) == [4]
    assert sizes(pool_with({"when": "0", "demand": 1}, min_nodes=2), 1) == [2]


def test_rules_run_once_an_interval_however_often_the_loop_wakes():
    assert [t.demand for t in run(pool_with({"demand": "demand + 1"}, interval="30s"), 7)] == [1, 1, 1, 2, 2, 2, 3]


def test_queued_work_wakes_an_empty_pool_before_its_interval():
    pool = pool_with({"when": "queuedCores > 0", "demand": 1}, interval="1h")
    scaler = Scaler(pool.status, Pace())
    assert scaler.decide(pool, observed(pool), [], 0).nodes == 0
    assert scaler.decide(pool, observed(pool), snapshots(make_job()), 1).nodes == 1


def test_the_pool_shrinks_only_after_demand_has_stayed_low():
    assert sizes(pool_with(start=3, scaleDownAfter="25s"), 5) == [3, 3, 3, 0, 0]


def test_a_paused_pool_holds_its_size():
    assert sizes(pool_with(start=3, mode="Paused"), 2, [make_job(500)]) == [3, 3]


@pytest.mark.parametrize(
    ("demand", "message"),
    [
        ("supply +* 1", "spec.scaling.stepwise[0].rules[0].demand: Line 1, Col 9"),
        ("suply + 1", "supply"),
        ("1 / queuedCores", "Line 1, Col 3"),
    ],
)
def test_a_bad_expression_is_located_and_the_pool_keeps_its_size(demand, message):
    for target in run(pool_with({"demand": demand}, start=3), 3):
        assert (target.nodes, target.rule_error.reason) == (3, "InvalidRule")
        assert message in target.rule_error.message


@pytest.fixture
def parsed(monkeypatch):
    """Every text that is parsed."""
    texts, parse = [], stepwise.parse_expression
    monkeypatch.setattr(stepwise, "parse_expression", lambda text, names: texts.append(text) or parse(text, names))
    return texts


def large_pool(last_demand="supply + 1"):
    """The largest table there can be. Spaces fill its expressions, because they are quick to parse."""
    rules = [{"when": "supply < 0".ljust(1024), "demand": "0".ljust(1024)}] * 31
    bands = [{"fromSupply": 8 * number, "rules": [*rules, {"demand": "supply + 1"}]} for number in range(31)]
    return pool_with(start=3, stepwise=[*bands, {"fromSupply": 800, "rules": [*rules, {"demand": last_demand}]}])


@pytest.mark.parametrize("last", ["1", "suply"])
def test_a_table_is_parsed_once_an_edit(parsed, last):
    bands = [{"fromSupply": 0, "rules": [{"demand": "8"}]}, {"fromSupply": 8, "rules": [{"demand": last}]}]
    pool = pool_with(stepwise=bands)
    scaler = Scaler(pool.status, Pace())
    assert {bool(target.rule_error) for target in run(pool, 5, scaler=scaler)} == {last == "suply"}
    assert parsed == ["8", last]
    mended = run(pool_with({"demand": "16"}), 5, scaler=scaler)[0]
    assert (mended.nodes, mended.rule_error, parsed) == (2, None, ["8", last, "16"])


def test_a_large_table_is_parsed_in_slices_while_the_pool_keeps_its_size(parsed):
    pool = large_pool()
    scaler, nodes, now = Scaler(pool.status, Pace()), 3, 0.0
    while nodes < 6:
        parsed.clear()
        target = scaler.decide(pool, observed(pool, nodes), [], now)
        assert sum(map(len, parsed)) <= stepwise.SLICE_CHARACTERS + 2048
        assert target.nodes in (nodes, nodes + 1) and now < 120
        nodes, now = target.nodes, min(scaler.due(pool))


def test_a_typo_at_the_end_of_a_large_table_is_found_once_and_no_rule_runs_before(parsed):
    targets = run(large_pool("suply"), 300)
    assert {target.nodes for target in targets} == {3}
    assert "stepwise[31].rules[31].demand" in targets[-1].rule_error.message
    assert len(parsed) == 32 * 63


def test_rules_that_never_grow_an_empty_pool_stall_it():
    pool = pool_with({"demand": "supply * 2"})
    assert run(pool, 1, [make_job()])[0].stalled
    assert not run(pool, 1)[0].stalled


@pytest.mark.parametrize(
    ("fields", "nodes"),
    [
        ({"count": 17}, 3),
        ({"count": 4, "cpu": 5}, 4),
        ({"count": 1000, "parallelism": 9}, 2),
        ({"count": 1000, "schedulingPolicy": "InOrder"}, 1),
        ({"count": 1000, "suspend": True}, 0),
    ],
)
def test_without_rules_the_pool_follows_what_may_run(fields, nodes):
    assert sizes(pool_with(), 1, [make_job(**fields)]) == [nodes]


def test_allocation_is_the_fullest_resource_and_utilisation_the_emptiest_in_use():
    pool = make_pool(node={"cpu": 4, "memory": 1000, "gpu": 1})
    load = Scaler(pool.status, Pace()).decide(pool, observed(pool, 2, booked=Resources(2000, 1500)), [], 0).load
    assert (load.supply, load.allocation, load.utilisation) == (8, 0.75, 0.25)


@given(
    st.lists(
        st.tuples(st.sampled_from(["supply", "demand"]), st.floats(0, 3), st.integers(-50, 50)), min_size=1, max_size=3
    ),
    st.integers(0, 4),
    st.integers(4, 20),
    st.integers(0, 40),
    st.sampled_from([{}, {"surplus": 3}, {"backlog": 3}, {"scaleDownAfter": "15s"}]),
)
def test_supply_stays_within_bounds(steps, least, most, start, limits):
    rules = [
        {"when": f"supply >= {32 * (len(steps) - 1 - n)}", "demand": f"{of} * {factor:f} + {offset}"}
        for n, (of, factor, offset) in enumerate(steps)
    ]
    for target in run(pool_with(*rules, start=start, min_nodes=least, max_nodes=most, **limits), 12):
        assert target.rule_error is None
        assert least <= target.nodes <= most and least * 8 <= target.demand <= most * 8
