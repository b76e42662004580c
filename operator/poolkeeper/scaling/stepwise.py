"""A table of rules that sets demand from the pool's numbers."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.pool import Band
from poolkeeper.formula import FormulaError, parse_expression
from poolkeeper.scaling.observation import Load

VARIABLES = (
    "supply",
    "demand",
    "allocation",
    "utilisation",
    "cpuRatio",
    "memoryRatio",
    "queuedCores",
    "preemptedCores",
    "interval",
)


def variables(load: Load, demand: float, interval: float) -> dict[str, float]:
    return {
        "supply": load.supply,
        "demand": demand,
        "allocation": load.allocation,
        "utilisation": load.utilisation,
        "cpuRatio": load.cpu_ratio,
        "memoryRatio": load.memory_ratio,
        "queuedCores": load.queued_cores,
        "preemptedCores": load.preempted_cores,
        "interval": interval,
    }


class Term:
    """An expression that knows which field it came from."""

    def __init__(self, field: str, source: float | str) -> None:
        self._field = field
        try:
            self._expression = parse_expression(source if isinstance(source, str) else f"{source:.12f}", VARIABLES)
        except FormulaError as error:
            raise self._problem(error) from None

    def value(self, values: Mapping[str, float]) -> float:
        try:
            return self._expression.evaluate(values)
        except FormulaError as error:
            raise self._problem(error) from None

    def _problem(self, error: FormulaError) -> Problem:
        return Problem(Reason.INVALID_RULE, f"{self._field}: {error}")


@dataclass(frozen=True)
class _Rule:
    when: Term | None
    demand: Term


class RuleTable:
    def __init__(self, bands: Sequence[Band]) -> None:
        ordered = sorted(enumerate(bands), key=lambda numbered: numbered[1].from_supply)
        self._thresholds = [band.from_supply for _, band in ordered]
        self._bands = [_compile(f"spec.scaling.stepwise[{number}]", band) for number, band in ordered]

    def match(self, values: Mapping[str, float]) -> Term | None:
        """The new demand, or None to keep it."""
        band = bisect_right(self._thresholds, values["supply"]) - 1
        rules = self._bands[band] if band >= 0 else []
        return next((rule.demand for rule in rules if rule.when is None or rule.when.value(values)), None)


def _compile(field: str, band: Band) -> list[_Rule]:
    return [
        _Rule(
            Term(f"{field}.rules[{number}].when", rule.when) if rule.when else None,
            Term(f"{field}.rules[{number}].demand", rule.demand),
        )
        for number, rule in enumerate(band.steps)
    ]
