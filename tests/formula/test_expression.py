import math

import pytest

from poolkeeper.formula import parse_expression
from tests.formula.pools import error_of

VARIABLES = ["supply", "utilisation", "queuedCores"]


def test_an_expression_knows_its_names_and_value():
    expression = parse_expression("queuedCores > 0 ? max(supply * 1.5, supply + 10) : 0", VARIABLES)
    assert expression.names == {"supply", "queuedCores"}
    assert expression.evaluate({"supply": 40, "queuedCores": 1}) == 60


def test_the_left_of_and_protects_a_division():
    expression = parse_expression("supply > 0 && queuedCores / supply > 2", VARIABLES)
    assert [expression.evaluate({"supply": supply, "queuedCores": 9}) for supply in (0, 3)] == [0, 1]


@pytest.mark.parametrize(
    ("text", "column", "cause"),
    [
        ("1 + utilization", 5, "did you mean utilisation?"),
        ("$PendingTasks", 1, "can read: queuedCores, supply, utilisation"),
        ("TimeInterval_Hour", 1, "Undefined symbol"),
        ("supply.GetSample(1)", 17, "plain numbers"),
        ("0 ? time() : 1", 5, "time()"),
        ("rand()", 1, "rand()"),
        ("stop()", 1, "stop()"),
        ("ciel(supply)", 1, "did you mean ceil?"),
        ("ceil(1, 2)", 1, "takes (double)"),
        ("lg(1, 2)", 1, "one number"),
        ('"5"', 1, "strings"),
        ("supply = 1", 8, "=="),
        ("1; 2", 2, "Unexpected ';'"),
    ],
)
def test_refused_when_parsed(text, column, cause):
    error = error_of(parse_expression, text, VARIABLES)
    assert error.column == column
    assert cause in error.cause


@pytest.mark.parametrize("values", [{}, {"supply": 0}, {"supply": math.nan}, {"supply": math.inf}, {"supply": 1e-320}])
def test_the_result_is_finite_or_an_error(values):
    error = error_of(parse_expression("1 / supply", VARIABLES).evaluate, values)
    assert error.code == "AutoScalingFormulaEvaluationError"
