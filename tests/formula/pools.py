"""Pools and shortcuts for the formula tests."""

from datetime import UTC, datetime

import pytest

from poolkeeper.formula import FormulaError, PoolState, evaluate, parse

NOW = datetime(2026, 3, 8, 14, 5, 9, 250_000, tzinfo=UTC).timestamp()


def history(values, lag=0, now=NOW):
    return [(now - lag - 30 * (len(values) - count), value) for count, value in enumerate(values, 1)]


def run(text, **state):
    return evaluate(parse(text), PoolState(NOW, **state))


def value(expression, **state):
    return run(f"x = {expression}", **state).variables["x"]


def error_of(action, *arguments, **options):
    with pytest.raises(FormulaError) as caught:
        action(*arguments, **options)
    return caught.value
