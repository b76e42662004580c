"""`check` warns of too few samples exactly where some history makes a run fail for want of them."""

import pytest

from poolkeeper.formula import FormulaError, PoolState, check, evaluate, parse
from poolkeeper.formula.errors import INSUFFICIENT_SAMPLES
from tests.formula.pools import NOW, history

PRELUDE = """w = TimeInterval_Minute * 5; pct = $PendingTasks.GetSamplePercent(w); count = $PendingTasks.Count();
v = $PendingTasks.GetSample(w, 0); newest = $PendingTasks.GetSample(3); busy = $CurrentDedicatedNodes;
"""
POOLS = [
    PoolState(NOW, current_dedicated=nodes, samples={"PendingTasks": history([4] * count, lag)})
    for count in (0, 1, 2, 3, 7, 40)
    for lag in (0, 60, 400, 3600)
    for nodes in (0, 1)
]
CAN_BE_EMPTY = [
    "v",
    "newest",
    "$PendingTasks.GetSample(5 * TimeInterval_Minute, 0)",
    "$PendingTasks.GetSample(TimeInterval_Minute, w, 0)",
    "$PendingTasks.GetSample(time() + -w, 0)",
    "$PendingTasks.GetSample(w, busy ? 50 : 0)",
    "$PendingTasks.GetSample(w, busy)",
    "v / 2",
    "v + v",
    "ln(v + 1)",
    "(busy ? v : newest)",
]
NEED_A_VALUE = ["max({})", "min({})", "avg({})", "range({})", "percentile({}, 90)", "std({}, 1)", "1 / len({})"]
NEED_MORE = ["std({})", "val({}, 1)"]
NEED_NONE = ["len({})", "sum({})", "norm({})", "val({}, 0)", "max(0, {})", "avg({}, busy)", "std({}, 1, 2)", "lg({})"]


def warnings_of(statements):
    return [warning for warning in check(PRELUDE + statements) if warning.code == "too-few-samples"]


def failures_of(statements):
    """Where runs fail. A window below its percentage has a warning of its own."""
    formula = parse(PRELUDE + statements)
    places = set()
    for pool in POOLS:
        try:
            evaluate(formula, pool)
        except FormulaError as error:
            if error.code != INSUFFICIENT_SAMPLES:
                places.add((error.line, error.column))
    return places


def assert_warned_where_it_fails(statements):
    (warning,) = warnings_of(statements)
    assert failures_of(statements) == {(warning.line, warning.column)}


def assert_safe(statements):
    assert warnings_of(statements) == []
    assert failures_of(statements) == set()


@pytest.mark.parametrize("vector", CAN_BE_EMPTY)
def test_every_use_of_every_vector_that_can_be_empty(vector):
    for use in NEED_A_VALUE + NEED_MORE:
        assert_warned_where_it_fails(f"x = {use.format(vector)}")
        assert_safe(f"u = {vector}; x = len(u) > 1 ? {use.format('u')} : 0")
    for use in NEED_NONE:
        assert_safe(f"x = {use.format(vector)}")


@pytest.mark.parametrize(
    "statements",
    [
        *(
            f"x = {test} ? avg(v) + avg(newest) : 0"
            for test in [
                *["pct", "pct > 0", "0 < pct", "pct != 0", "pct >= 1", "pct == 100", "!(pct <= 0)", "pct > busy"],
                *["len(v)", "len(v) >= 1", "len(v * 2) > 0", "sum(v) > 0", "max(0, v)", "max(v, -1) >= 0"],
                *["busy && pct", "pct >= 70 || len(v) > 2", "min(pct, count) > 0", "(pct > 0 ? 1 : 0) == 1"],
                "$PendingTasks.GetSamplePercent(TimeInterval_Minute * 2) > 0",
            ]
        ),
        "x = pct == 0 ? 0 : max(v)",
        "x = !len(v) ? 0 : val(v, len(v) - 1)",
        "pct < 10 ? stop() : 0; x = max(v)",
        "x = count ? max(newest) : 0",
        "x = count >= 3 ? val(newest, 2) : 0",
        "x = count ? max(busy ? newest : $PendingTasks.GetSample(1)) : 0",
        "x = pct >= 70 ? val(v, 6) : 0",
        "x = pct > 10 ? std(v) : 0",
        "x = len(v, newest) ? max(v, newest) : 0",
        "u = len(v) ? v : ln(1, 2); x = max(u)",
        "size = len(v); x = size > 0 ? sum(v) / size : 0",
        "x = sum(v) / max(1, len(v))",
        "x = std($PendingTasks.GetSample(w))",
        "x = max($PendingTasks.GetSample(w, 1))",
        "x = max($PendingTasks.GetSample(TimeInterval_Second * 30))",
        "x = avg($PendingTasks.GetSample(w)) + max(newest)",
        "x = 0 ? max(v) : 1",
    ],
)
def test_a_guarded_use_of_samples_is_safe(statements):
    assert_safe(statements)


@pytest.mark.parametrize(
    "statements",
    [
        *(
            f"x = {test} ? avg(v) : 0"
            for test in [
                *["pct >= 0", "pct < 70", "pct == 0", "pct != 50", "pct >= busy", "pct || busy", "len(v) >= 0"],
                *["count > 0", "len(newest) > 0", "len(v, 1) > 0", "len(v, newest)", "max(1, v) > 0", "sum(v, 1)"],
                "$PendingTasks.GetSamplePercent(w * 2) > 0",
            ]
        ),
        "x = pct ? max($RunningTasks.GetSample(1)) : 0",
        "x = pct ? max($PendingTasks.GetSample(0)) : 0",
        "x = pct ? max($PendingTasks.GetSample(busy)) : 0",
        "x = pct ? 1 : 0; y = max(v)",
        "x = busy ? avg($PendingTasks.GetSample(w)) : 0; y = max(newest)",
        "x = max(0, avg(v))",
        "x = max(v, newest)",
        "x = val(v, len(v) - 1)",
        "x = pct >= 70 ? val(v, 7) : 0",
        "x = pct >= 10 ? std(v) : 0",
        "x = count > 5 ? std($PendingTasks.GetSample(1)) : 0",
        "x = 1 / count",
        "x = sum(newest - v)",
    ],
)
def test_tests_that_do_not_guard(statements):
    assert_warned_where_it_fails(statements)


def test_the_left_of_a_logical_operator_is_no_guard_since_azure_may_not_short_circuit():
    assert warnings_of("x = len(v) > 0 && max(v) > 3")


def test_two_metrics_that_are_read_alike_can_be_added():
    assert not warnings_of("x = max(0, $ActiveTasks.GetSample(1) + $RunningTasks.GetSample(1))")


@pytest.mark.parametrize(("seconds", "is_too_short"), [(30, True), (60, True), (90, False)])
def test_a_window_within_the_sample_lag_is_pointed_out(seconds, is_too_short):
    (warning,) = warnings_of(f"x = max($PendingTasks.GetSample(TimeInterval_Second * {seconds}, 0))")
    assert ("look further back" in warning.message) == is_too_short
