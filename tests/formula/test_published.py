"""Formulas that others published, and what the real service made of them."""

import csv
import re
from datetime import datetime

import pytest

from poolkeeper.formula import FormulaError, PoolState, check, evaluate, parse, unchanged_results
from poolkeeper.formula.symbols import METRICS
from tests.formula.pools import NOW, error_of, history, value
from tests.support.shared_data import shared_data

FORMULAS = shared_data("formulas")


def rows(name):
    with (FORMULAS / name).open(encoding="utf-8", newline="") as table:
        return list(csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE))


def read(name):
    return (FORMULAS / name).read_text(encoding="utf-8")


def steady(level, now=NOW):
    return {metric.removeprefix("$"): history([level] * 240, now=now) for metric in METRICS}


@pytest.mark.parametrize("row", rows("INDEX.tsv"), ids=lambda row: row["file"])
def test_a_published_formula_is_accepted_or_refused_as_by_azure(row):
    text, state = read(row["file"]), PoolState(NOW, samples=steady(3))
    if row["status"] == "rejected":
        assert error_of(parse, text).code == "AutoScalingFormulaSyntaxError"
    elif row["status"] in ("evaluation-error", "unknown"):
        error = error_of(evaluate, parse(text), state)
        assert error.code == "AutoScalingFormulaEvaluationError"
        assert str(error_of(check, text)).startswith(str(error))
    else:
        codes = {warning.code for warning in check(text)}
        assert evaluate(parse(text), state).results.startswith("$TargetDedicatedNodes=")
        assert "too-few-samples" not in codes
        assert "unguarded-window" in codes or "Insufficient" not in row["error_or_note"]


def state_described_by(context):
    moment = re.search(r"\d{4}-\d\d-\d\dT\S+Z", context)
    now = datetime.fromisoformat(moment[0]).timestamp() if moment else NOW
    target = re.search(r"target (\d+)", context)
    samples = {} if "no samples" in context else steady(0, now)
    return PoolState(now, target_dedicated=int(target[1]) if target else 0, samples=samples)


def in_current_form(results):
    """Results from before spot nodes existed have the old name and no spot target."""
    if "$TargetLowPriorityNodes" in results:
        return results
    return re.sub(r"^\$TargetDedicated(?:Nodes)?=(\d+)", r"$TargetDedicatedNodes=\1;$TargetLowPriorityNodes=0", results)


@pytest.mark.parametrize("row", [row for row in rows("evaluations.tsv") if row["formula"]])
def test_an_evaluation_matches_what_azure_recorded(row):
    text = read(row["formula"][1:]) if row["formula"].startswith("@") else row["formula"]
    state = state_described_by(row["context"])
    try:
        results, failure = evaluate(parse(text), state).results, ("", "")
    except FormulaError as error:
        results, failure = unchanged_results(state), (error.code, str(error))
    assert failure == (row["error_code"], row["error_detail"])
    if row["results"]:
        assert results == in_current_form(row["results"])


@pytest.mark.parametrize("row", [row for row in rows("evaluations.tsv") if not row["formula"]])
def test_recorded_shortage_without_its_formula(row):
    cause = row["error_detail"].split(": ", 1)[1]
    metric, received = re.search(r"\$(\w+) wanted 70%, received (\d+)%", cause).groups()
    samples = {metric: history([1] * int(received))}
    error = error_of(value, f"${metric}.GetSample(TimeInterval_Minute * 50)", samples=samples)
    assert (error.code, error.cause) == (row["error_code"], cause)
