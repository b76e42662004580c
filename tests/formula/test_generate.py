"""The generated formula, judged by evaluating it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from poolkeeper.formula import PoolState, check, evaluate, parse
from poolkeeper.formula.generate import HOLD_SIZE, Advice, generate
from tests.support.builders import make_pool

NOW = 1_800_000_000.0
FALLBACK = {"fallback": "WhenShort", "maxDedicatedNodes": 20}
RULES = {"stepwise": [{"fromSupply": 0, "rules": [{"demand": 1}]}]}


def spec(**fields):
    return make_pool("azure", **{"maxNodes": 80} | fields).spec


def history(values):
    """Oldest first, readable a minute late."""
    return [(NOW - 60 - 30 * age, value) for age, value in reversed(list(enumerate(reversed(values))))]


def advice(nodes=0, dedicated=0, slots=1.0, expires=NOW + 60, **fields):
    return Advice(nodes, dedicated, 10_000, slots, expires, **fields)


def targets(pool, given_advice=None, tasks=(), preempted=(), spot=0):
    samples = {"PendingTasks": history(tasks), "PreemptedNodeCount": history(preempted)}
    state = PoolState(NOW, target_low_priority=spot, current_low_priority=spot, samples=samples)
    result = evaluate(parse(generate(pool, 8, given_advice)), state)
    assert result.deallocation == "taskcompletion"
    return result.target_low_priority, result.target_dedicated


@pytest.mark.parametrize(
    "given_advice", [None, advice(3, 1, 2.5, ignore_samples_until=NOW), advice(unrunnable_tasks=2, most_nodes=1)]
)
@pytest.mark.parametrize(
    "fields",
    [{}, {"capacity": "Dedicated"}, {"spot": FALLBACK | {"preempted": "Shed"}}, {"scaling": RULES}],
)
def test_it_falls_into_none_of_the_known_traps(fields, given_advice):
    assert check(generate(spec(**fields), 8, given_advice)) == []


def test_a_new_pool_gets_its_minimum_or_what_the_operator_knows_of():
    assert targets(spec(minNodes=2)) == (2, 0)
    assert targets(spec(), advice(5)) == (5, 0)


def test_slots_come_from_the_operator_and_then_from_the_assumption():
    pool = spec(azure={"assumedSlotsPerTask": 3})
    assert targets(pool, advice(slots=2), [17]) == (5, 0)
    assert targets(pool, advice(slots=2, expires=NOW - 1), [17]) == (9, 0)
    assert targets(spec(), None, [17]) == (17, 0)


def test_a_size_that_does_not_divide_evenly_buys_no_extra_node():
    assert targets(spec(), advice(slots=8 / 3), [30]) == (10, 0)


def test_without_the_operator_it_holds_for_scale_down_after_and_then_drains():
    assert targets(spec(), None, [0] * 10 + [9] + [0] * 4, spot=9) == (9, 0)
    assert targets(spec(), None, [9] + [0] * 14, spot=9) == (0, 0)


def test_recent_tasks_bring_back_no_node_that_has_gone_or_was_preempted():
    recent = [0] * 10 + [9] + [0] * 4
    assert targets(spec(), None, recent) == (0, 0)
    assert targets(spec(), None, recent, spot=4) == (4, 0)
    assert targets(spec(), None, recent, preempted=[4], spot=4) == (0, 0)


def test_stepwise_demand_is_exact_until_it_lapses():
    pool = spec(scaling=RULES, spot=FALLBACK)
    assert targets(pool, advice(7, dedicated=2), [500]) == (7, 2)
    assert targets(pool, advice(7, dedicated=2, expires=NOW - 1), [0] * 20) == (0, 0)


@pytest.mark.parametrize(
    ("strategy", "tasks", "current", "preempted", "target"),
    [
        ("Replace", 500, 80, 10, 90),
        ("Replace", 500, 90, 14, 94),
        ("Replace", 0, 8, 8, 0),
        ("Shed", 500, 80, 10, 70),
        # Subtracting from the cap would raise the target to 76 here, and keep the dead nodes.
        ("Shed", 500, 70, 4, 66),
        # Subtracting from demand would give 0.
        ("Shed", 5, 20, 8, 5),
    ],
)
def test_the_target_follows_the_strategy_for_preempted_nodes(strategy, tasks, current, preempted, target):
    assert targets(spec(spot={"preempted": strategy}), None, [tasks], [preempted], current) == (target, 0)


def test_nodes_that_were_just_removed_are_not_replaced_twice():
    assert targets(spec(), advice(80, ignore_samples_until=NOW + 1), [5000], [10], 70) == (80, 0)


def test_an_old_sample_keeps_no_nodes():
    samples = {"PendingTasks": [(NOW - 601, 50)], "PreemptedNodeCount": [(NOW - 601, 5)]}
    result = evaluate(parse(generate(spec(minNodes=1), 8)), PoolState(NOW, current_low_priority=9, samples=samples))
    assert result.target_low_priority == 1


@pytest.mark.parametrize(("minutes", "asked", "target"), [(20, 90, 70), (5, 90, 90), (20, 80, 90)])
def test_replace_sheds_only_when_replacements_have_long_not_come(minutes, asked, target):
    samples = {"PendingTasks": history([500]), "PreemptedNodeCount": history([0] * 40 + [10] * 2 * minutes)}
    state = PoolState(NOW, target_low_priority=asked, current_low_priority=80, samples=samples)
    assert evaluate(parse(generate(spec(), 8)), state).target_low_priority == target


def test_the_operator_can_discount_tasks_and_hold_the_pool_back_until_its_figures_lapse():
    assert targets(spec(), advice(slots=8, unrunnable_tasks=5), [7]) == (2, 0)
    assert targets(spec(minNodes=3), advice(9, most_nodes=1), [70]) == (1, 0)
    assert targets(spec(minNodes=3), advice(9, most_nodes=1, expires=NOW - 1), [0]) == (3, 0)


def test_a_paused_pool_keeps_its_targets():
    result = evaluate(parse(HOLD_SIZE), PoolState(NOW, target_dedicated=2, target_low_priority=7))
    assert (result.target_dedicated, result.target_low_priority) == (2, 7)


samples = st.lists(st.integers(0, 5000), max_size=25)
advices = st.builds(
    Advice,
    st.integers(0, 200),
    st.integers(0, 200),
    st.integers(0, 200),
    st.floats(1, 8),
    st.sampled_from([NOW - 1, NOW + 1]),
    st.sampled_from([0, NOW - 1, NOW + 1]),
)


@given(
    st.integers(1, 100),
    st.floats(0, 1),
    st.sampled_from(["Replace", "Shed"]),
    st.sampled_from([{}, RULES, {"scaleDownAfter": "0s"}]),
    st.none() | advices,
    samples,
    samples,
    st.integers(0, 300),
)
def test_it_never_fails_and_never_passes_the_limits(most, share, strategy, scaling, given_advice, tasks, dead, current):
    most_dedicated = int(most * share)
    spot_spec = {"fallback": "WhenShort", "maxDedicatedNodes": most_dedicated, "preempted": strategy}
    spot, dedicated = targets(spec(maxNodes=most, spot=spot_spec, scaling=scaling), given_advice, tasks, dead, current)
    preempted = min(dead[-1] if dead else 0, current)
    assert dedicated <= most_dedicated
    assert max(0, spot - preempted) + dedicated <= most


@pytest.mark.parametrize("scale_down_after", ["0s", "1m", "90s", "1h"])
@pytest.mark.parametrize("strategy", ["Replace", "Shed"])
def test_it_never_reduces_an_empty_vector(scale_down_after, strategy):
    pool = spec(scaling={"scaleDownAfter": scale_down_after}, spot={"preempted": strategy})
    assert check(generate(pool, 8)) == []
    # No samples, one that is too late for a short window, and one that is too old for any.
    for samples in ([], [(NOW - 60, 0)], [(NOW - 7200, 0)]):
        state = PoolState(NOW, samples={"PendingTasks": samples, "PreemptedNodeCount": samples})
        assert evaluate(parse(generate(pool, 8)), state).target_low_priority == 0
