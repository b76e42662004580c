import math
import random
from collections import deque
from collections.abc import Sequence

import pytest

from poolkeeper.formula import PoolState, evaluate, parse, unchanged_results
from tests.formula.pools import NOW, error_of, history, run, value

RISING = {"PendingTasks": history([1, 2, 3, 4, 5, 6])}
MINUTE = "TimeInterval_Minute"


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("2 + 3 * 4 - 6 / 2 / 3", 13),
        ("10 - 3 - -2", 9),
        ("1 || 0 && 0", 1),
        ("2 == 2 < 3", 0),
        ("!0 + !7", 1),
        ("0 && 1 / 0", 0),
        ("3 || 1 / 0", 1),
        ("0 ? 1 / 0 : 2 ? 3 : 4", 3),
        (".5 + 1.5e1", 15.5),
        ('"a" < "b"', 1),
        ("avg(1, 2, 6)", 3),
        ("norm(3, 4)", 5),
        ("range(4, 9, 1)", 8),
        ("std(2, 4, 6)", 2),
        ("lg(8) + log(100) + ln(1)", 5),
        ("lg(2, 4)", (1, 2)),
        ("ceil(1.2) * 10 + floor(-1.2)", 18),
        ("round(2.5) * 10 + round(-0.5) + round(0.49999999999999994)", 29),
        ("min(25, $PendingTasks.GetSample(3))", 4),
        ("len($PendingTasks.GetSample(99), 1)", 7),
        ("sum($PendingTasks.GetSample(0))", 0),
        ("val($PendingTasks.GetSample(3), 1)", 5),
        ("percentile($PendingTasks.GetSample(6), 50)", 3),
        ("percentile($PendingTasks.GetSample(6), 0)", 1),
        ("$PendingTasks.GetSample(2) * 2 - $PendingTasks.GetSample(2)", (5, 6)),
        ("$PendingTasks", 6),
        ("$PendingTasks.Count()", 6),
        ("$PendingTasks.GetSamplePeriod() == 30 * TimeInterval_Second", 1),
        (f"time() - $PendingTasks.HistoryBeginTime() == {MINUTE} * 2.5", 1),
        (f"$PendingTasks.GetSample({MINUTE})", (5, 6)),
        (f"$PendingTasks.GetSample({MINUTE}, 2 * {MINUTE})", (3, 4)),
        (f"$PendingTasks.GetSample(2 * {MINUTE}, {MINUTE}, 100)", (3, 4)),
        (f"$PendingTasks.GetSample(time() + -{MINUTE}, time())", (5, 6)),
        (f"$PendingTasks.GetSamplePercent(6 * {MINUTE})", 50),
        (f"len($PendingTasks.GetSample(6 * {MINUTE}, 50))", 6),
        ("max(0, $FailedTasks.GetSample(1)) + val($FailedTasks.GetSample(1), 0)", 0),
        ("TimeInterval_Week / 7 - TimeInterval_Day == TimeInterval_Zero", 1),
        ("TimeInterval_100ns * 10000 == TimeInterval_Millisecond", 1),
        ("time().year * 10000 + time().month * 100 + time().day", 20260308),
        ("time().hour * 10000 + time().minute * 100 + time().second", 140509),
        ("time().weekday", 0),
        ("(TimeInterval_Day + time()).weekday", 1),
        ('time("2026-03-08T16:05:09.25+02:00") == time()', 1),
        ('time("Sun, 01 Mar 2026 00:00:00 GMT") == time("2026-03")', 1),
    ],
)
def test_expressions_evaluate_to_their_values(expression, expected):
    assert value(expression, samples=RISING) == expected


@pytest.mark.parametrize(
    ("expression", "column", "cause"),
    [
        ("1 / (2 - 2)", 3, "Division by zero"),
        ("$PendingTasks.GetSample(1) / 0", 28, "Division by zero"),
        ("1e308 * 10", 7, "Overflow"),
        ("sum(1e308, 1e308)", 1, "Overflow"),
        ("TimeInterval_Year * 1e300", 19, "Overflow"),
        ("time() + TimeInterval_Year * 9000", 8, "Overflow"),
        ("ln(0)", 1, "positive"),
        ("std(1)", 1, "two values"),
        ("avg($FailedTasks.GetSample(1))", 1, "empty vector"),
        ("val($PendingTasks.GetSample(2), 2)", 1, "no index 2"),
        ("percentile($PendingTasks.GetSample(2), 101)", 1, "0 to 100"),
        ("$PendingTasks.GetSample(1) + $PendingTasks.GetSample(2)", 28, "one length"),
        ("2 * $PendingTasks.GetSample(1)", 3, "a double and a doubleVec"),
        ("$PendingTasks.GetSample(-1)", 24, "negative"),
        ("time() - TimeInterval_Day", 8, "negated interval"),
        ("time() ? 1 : 2", 8, "must be a double"),
        ('time("2026-02-30")', 1, "Invalid time"),
        ('time("2026-02-03T10:00:00.1234567Z")', 1, "6 fractional digits"),
        ("time().hours", 8, "did you mean hour?"),
        ("max()", 1, "one or more"),
        ("$TaskSlotsPerNode.Count()", 1, "not a sampled variable"),
        ("1 + y", 5, "Undefined symbol: y"),
    ],
)
def test_failures_are_located(expression, column, cause):
    error = error_of(run, f"x =\n{expression}", samples=RISING)
    assert (error.code, error.line, error.column) == ("AutoScalingFormulaEvaluationError", 2, column)
    assert cause in error.cause


def test_a_late_window_fails_at_its_parenthesis():
    late = {"PendingTasks": history([1] * 20, lag=60)}
    error = error_of(value, f"$PendingTasks.GetSample(3 * {MINUTE})", samples=late)
    assert error.code == "InsufficientSampleData"
    assert str(error) == "Line 1, Col 28: Insufficient data from data set: $PendingTasks wanted 70%, received 66%"


def test_targets_are_truncated_and_clamped_only_at_the_end():
    outcome = run("$TargetDedicatedNodes = 2.9; $TargetLowPriorityNodes = -4; x = $TargetDedicated")
    assert (outcome.target_dedicated, outcome.target_low_priority, outcome.variables) == (2, 0, {"x": 2.9})


def test_targets_start_from_the_pool():
    state = PoolState(NOW, 1, 2, 3, 4, 5)
    text = "x = $CurrentDedicated * 100 + $CurrentLowPriorityNodes * 10 + $TaskSlotsPerNode"
    assert evaluate(parse(text), state).results == unchanged_results(state) + ";x=345"
    assert unchanged_results(state).startswith("$TargetDedicatedNodes=1;$TargetLowPriorityNodes=2;")


@pytest.mark.parametrize(
    "text", ["$TargetDedicated=1; $TargetDedicatedNodes=2", "$TargetDedicatedNodes=2; $TargetDedicated=1"]
)
def test_the_full_name_outranks_its_alias(text):
    assert run(text).target_dedicated == 2


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("$TargetDedicatedNodes = 1e30", "Overflow"),
        ("$TargetDedicatedNodes = $PendingTasks.GetSample(1)", "not a doubleVec"),
        ("$NodeDeallocationOption = 1", "must be a string"),
        ('$NodeDeallocationOption = "soon"', "must be one of"),
        ("$CurrentDedicatedNodes = 1", "read-only"),
        ("TimeInterval_Hour = 1", "read-only"),
    ],
)
def test_a_bad_assignment_fails_with_its_column_and_cause(statement, cause):
    error = error_of(run, f"a = 1; {statement}")
    assert error.column == 8
    assert cause in error.cause


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_sample_that_is_not_finite_never_reaches_a_target(bad):
    text = "$TargetDedicatedNodes = max(0, $CPUPercent.GetSample(1))"
    assert "not a finite number" in error_of(run, text, samples={"CPUPercent": history([bad])}).cause


def test_stop_keeps_what_was_set():
    outcome = run("$TargetDedicatedNodes = 3; 1 ? stop() : 0; $TargetDedicatedNodes = 1 / 0")
    assert outcome.target_dedicated == 3


def test_rand_draws_from_the_given_generator():
    outcome = evaluate(parse("x = rand()"), PoolState(NOW), random.Random(7))
    assert outcome.variables["x"] == random.Random(7).random()


def test_results_spell_every_type():
    text = "t = time(); $V = $PendingTasks.GetSample(2) / 2; i = -TimeInterval_Hour * 25.5; z = -0; s = requeue"
    assert run(text, samples=RISING).results.split(";")[3:] == [
        "i=-1.01:30:00",
        "s=requeue",
        "t=2026-03-08T14:05:09.250Z",
        "$V=[2.5,3]",
        "z=0",
    ]


def test_a_vector_cannot_double_until_memory_runs_out():
    assert "vector elements" in error_of(run, "v = ln(9, 9);" + "v = ln(v, v) + 9;" * 99).cause


def test_only_the_window_is_read_from_a_long_history():
    touched = []

    class LongHistory(Sequence):
        def __len__(self):
            return 1_000_000

        def __getitem__(self, index):
            touched.append(index)
            return NOW - 30 * (len(self) - 1 - index), 2

    assert value(f"sum($PendingTasks.GetSample(5 * {MINUTE}))", samples={"PendingTasks": LongHistory()}) == 20
    assert len(touched) < 100


def test_a_deque_serves_as_history():
    assert value("$PendingTasks.GetSample(2)", samples={"PendingTasks": deque(history([1, 2, 3]))}) == (2, 3)
