import pytest

from poolkeeper.formula import check
from tests.formula.pools import error_of

PRELUDE = """$NodeDeallocationOption = taskcompletion; $TargetLowPriorityNodes = 0; w = TimeInterval_Minute * 5;
pct = $PendingTasks.GetSamplePercent(w); n = max(0, $PendingTasks.GetSample(1));
"""
KILLS = "scale-in-kills-tasks"
WINDOW = "max($PendingTasks.GetSample(w))"


def codes(text):
    return [warning.code for warning in check(PRELUDE + text)]


@pytest.mark.parametrize(
    ("branch", "cause"),
    [
        ("pcnt", "Undefined symbol: pcnt (did you mean pct?)"),
        ("$n", "did you mean n?"),
        ("w + 1", "a timeinterval and a double"),
        ('time("yesterday").hour', "Invalid time"),
        ("mean(1)", "Unknown function"),
        ("$PendingTasks.GetSamples(1)", "did you mean GetSample?"),
        ("$PendingTask.Count()", "did you mean $PendingTasks?"),
        ("$PendingTasks.GetSample(1, 2)", "GetSample() takes"),
        ("(n ? w : 1) * w", "a timeinterval and a timeinterval"),
        ("max(1, n ? 2 : w)", "max() takes"),
        ("w.hour", "must be a timestamp"),
        ("(w ? 1 : 2)", "A condition"),
    ],
)
@pytest.mark.parametrize("condition", ["n", "0"])
def test_errors_are_found_in_any_branch(condition, branch, cause):
    error = error_of(check, f"{PRELUDE}x = {condition} ? {branch} : 1")
    assert error.line == 3
    assert cause in error.cause


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("$PendingTasks = 1", "read-only"),
        ("$TargetDedicatedNodes = n ? 1 : $PendingTasks.GetSample(1)", "not a doubleVec"),
        ("$TargetDedicatedNodes = 1e20", "Overflow"),
        ('$NodeDeallocationOption = n ? requeue : "later"', "must be one of"),
        ("slots = 1 - 1; x = n / slots", "Division by zero"),
        ("x = n ? $PendingTasks.GetSample(w, 170) : 0", "0 to 100"),
        ("x = x + 1", "Undefined symbol"),
    ],
)
def test_a_formula_that_must_fail_is_refused_with_its_cause(text, cause):
    assert cause in error_of(check, PRELUDE + text).cause


@pytest.mark.parametrize(
    "text",
    [
        f"x = pct < 70 ? n : {WINDOW}",
        f"x = 80 <= pct ? {WINDOW} : n",
        f"x = !(pct < 70) && n ? {WINDOW} : n",
        f"x = pct < 70 || n == 0 ? n : {WINDOW}",
        f"x = pct < 70 ? 0 : n > 5 ? 1 : {WINDOW}",
        f"ok = pct >= 70 ? 1 : 0; x = ok == 0 ? n : {WINDOW}",
        f"x = min(pct, $CPUPercent.GetSamplePercent(w)) >= 70 ? {WINDOW} : n",
        f"pct < 70 ? stop() : 0; x = {WINDOW}",
        "x = pct >= 70 ? max($PendingTasks.GetSample(300 * TimeInterval_Second)) : n",
        "x = pct >= 50 ? max($PendingTasks.GetSample(w, 50)) : n",
        "x = pct >= n ? max(0, $PendingTasks.GetSample(w, n)) : n",
        "x = max(0, $PendingTasks.GetSample(w, 0), $PendingTasks.GetSample(10))",
        "slots = 0; x = slots > 0 ? n / slots : 0; y = slots && n / slots",
        "v = pct < 70 ? 0 : $PendingTasks.GetSample(w); $TargetDedicatedNodes = pct < 70 ? v : max(v)",
        "$TargetDedicatedNodes = min(10, ceil(n / $TaskSlotsPerNode)) * 2 - (n > 3 ? 1 : $CurrentDedicatedNodes)",
        "$TargetDedicatedNodes = n / 2; $TargetDedicatedNodes = round($TargetDedicatedNodes)",
        "$TargetDedicatedNodes = 10 / 2 + val($PendingTasks.GetSample(1), 0) + $PendingTasks.Count()",
        "$TargetDedicatedNodes = max(0, $ActiveTasks.GetSample(1)) + max(0, $RunningTasks.GetSample(1))",
        "$TargetLowPriorityNodes = 0",
        "cap = 0; $TargetLowPriorityNodes = max(0, min(n / 2 - 1, cap))",
        "$TargetLowPriorityNodes = n; $TargetDedicatedNodes = max(0, $PreemptedNodeCount.GetSample(1))",
        "$NodeDeallocationOption = requeue; $TargetDedicatedNodes = 3",
        "$NodeDeallocationOption = requeue; $TargetDedicatedNodes = min(50, max($TargetDedicatedNodes, n))",
        "Max_TargetDedicatedNodes = 5; MaxTargetDedicatedNodes = 5",
        *(
            f"$NodeDeallocationOption = requeue; now = $CurrentDedicatedNodes; $TargetDedicatedNodes = {target}"
            for target in ("n > now ? min(n, 50) : now", "now >= n ? now : n", "n ? 10 : now", "ceil(now * 1.1)")
        ),
        "$TargetDedicatedNodes = min(50, n)",
        "cap = min(50, $PendingTasks.GetSample(1)); $TargetDedicatedNodes = pct < 70 ? 0 : cap",
        "pct < 70 ? stop() : 0; $TargetDedicatedNodes = min(50, $PendingTasks.GetSample(1))",
        "$TargetDedicatedNodes = $PendingTasks.Count() > 0 ? min(50, $PendingTasks.GetSample(1)) : 0",
        "targetDedicated = n; $TargetDedicatedNodes = targetDedicated",
    ],
)
def test_sound_formulas_raise_no_alarm(text):
    assert codes(text) == []


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (f"x = {WINDOW}", "unguarded-window"),
        (f"x = pct < 70 ? {WINDOW} : n", "unguarded-window"),
        (f"x = pct < 50 ? n : {WINDOW}", "unguarded-window"),
        (f"x = pct >= 70 || n ? {WINDOW} : n", "unguarded-window"),
        (f"x = pct >= 70 && {WINDOW} > 1", "unguarded-window"),
        (f"x = pct < 70 ? 0 : 1; y = {WINDOW}", "unguarded-window"),
        (f"w = w * 2; x = pct < 70 ? n : {WINDOW}", "unguarded-window"),
        ("x = pct < 70 ? n : max($RunningTasks.GetSample(w))", "unguarded-window"),
        ("$TargetDedicatedNodes = max(0, $ActiveTasks.GetSample(1))", "active-tasks-only"),
        ("$TargetDedicatedNodes = n / 4", "fractional-target"),
        ("$TargetDedicated = n ? 1 : 0.5", "fractional-target"),
        ("$TargetDedicatedNodes = max(0, $CPUPercent.GetSample(1))", "fractional-target"),
        ("$TargetDedicatedNodes = n / 4; n ? stop() : 0; $TargetDedicatedNodes = 1", "fractional-target"),
        ("$NodeDeallocationOption = terminate; $TargetDedicatedNodes = n", "scale-in-kills-tasks"),
        ("unused = max(0, $PreemptedNodeCount.GetSample(1)); $TargetLowPriorityNodes = n", "preemption-ignored"),
        ("$TargetDedicatedNodes = $PendingTasks", "bare-metric"),
        ("x = $MemoryBytes.Count()", "retired-name"),
        ("TargetDedicatedNodes = n", "misspelt-setting"),
        ("$TargetDedicatedNodess = n", "misspelt-setting"),
        ("$TargetDedicatedNodes = min(50, $PendingTasks.GetSample(1))", "cap-on-new-pool"),
        ("$TargetDedicatedNodes = min(50, $PendingTasks.GetSample(1) * 2)", "cap-on-new-pool"),
        (
            "s = $PendingTasks.GetSample(3); $TargetDedicatedNodes = pct < 70 ? max(0, min(s, 50)) : n",
            "cap-on-new-pool",
        ),
        *(
            (
                f"$NodeDeallocationOption = requeue; now = $CurrentDedicatedNodes; $TargetDedicatedNodes = {target}",
                KILLS,
            )
            for target in ("n < now ? n : now", "n ? 10 : pct ? 5 : now", "n ? now : 0", "floor(now * 0.9)")
        ),
    ],
)
def test_each_known_pitfall_gets_its_warning(text, code):
    assert codes(text) == [code]


def test_warnings_come_in_order_with_positions():
    warnings = check("x = avg($ActiveTasks.GetSample(TimeInterval_Hour));\n  $TargetDedicatedNodes = x")
    assert [(warning.line, warning.column, warning.code) for warning in warnings] == [
        (1, 9, "active-tasks-only"),
        (1, 31, "unguarded-window"),
        (2, 3, "fractional-target"),
        (2, 3, "scale-in-kills-tasks"),
    ]


@pytest.mark.parametrize("text", ["wanted = 3", "$NodeDeallocationOption = requeue; stop(); $TargetDedicatedNodes = 1"])
def test_a_formula_that_sets_no_target(text):
    assert [warning.code for warning in check(text)] == ["no-target"]
