"""A table of rules that sets demand from the pool's numbers."""

from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.api.pool import Band
from poolkeeper.formula import FormulaError, parse_expression
from poolkeeper.planning.observation import Load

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
# Parsing takes about 10 microseconds and 130 bytes a character, and the API allows over a million characters.
# So a table is parsed in slices, and a very large one keeps only the band in use.
SLICE_CHARACTERS = 8 * 1024
_KEPT_CHARACTERS = 64 * 1024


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


class _ParsedBand:
    """A band, and as many of its rules as have been parsed."""

    def __init__(self, number: int, band: Band) -> None:
        self._field = f"spec.scaling.stepwise[{number}]"
        self._steps = band.steps
        self.from_supply = band.from_supply
        self.sizes = [len(step.when or "") + len(str(step.demand)) for step in band.steps]
        self.rules: list[_Rule] = []

    @property
    def is_complete(self) -> bool:
        return len(self.rules) == len(self._steps)

    def parse_next_rule(self) -> int:
        """Parse one more rule, and return how many characters it has."""
        number = len(self.rules)
        step = self._steps[number]
        field = f"{self._field}.rules[{number}]"
        when = Term(f"{field}.when", step.when) if step.when else None
        self.rules.append(_Rule(when, Term(f"{field}.demand", step.demand)))
        return self.sizes[number]


class RuleTable:
    """One version of a pool's stepwise rules, parsed a slice at a time. An error in any rule stops all of them."""

    def __init__(self, bands: Sequence[Band]) -> None:
        numbered = (_ParsedBand(number, band) for number, band in enumerate(bands))
        self._bands = sorted(numbered, key=lambda band: band.from_supply)
        self._unchecked = deque(self._bands)
        self._keeps_all = sum(sum(band.sizes) for band in self._bands) <= _KEPT_CHARACTERS
        self._error: Cause | None = None

    def parse_slice(self, supply: float) -> bool:
        """Do a bounded part of the parsing. True once `match` needs no more at this supply. Raises `Problem`."""
        if self._error:
            raise Problem(*self._error)
        in_use = self._band_at(supply)
        parsed = 0
        while band := self._next_to_parse(in_use):
            if parsed >= SLICE_CHARACTERS:
                return False
            try:
                parsed += band.parse_next_rule()
            except Problem as problem:
                self._error = problem.cause
                raise
        return True

    def check(self, supply: float = 0.0) -> None:
        """Do all of the parsing at once. Raises `Problem`."""
        while not self.parse_slice(supply):
            pass

    def match(self, values: Mapping[str, float]) -> Term | None:
        """Return the demand expression of the first rule that applies, or None to keep the present demand."""
        self.check(values["supply"])
        band = self._band_at(values["supply"])
        rules = band.rules if band else []
        return next((rule.demand for rule in rules if rule.when is None or rule.when.value(values)), None)

    def _band_at(self, supply: float) -> _ParsedBand | None:
        above = bisect_right(self._bands, supply, key=lambda band: band.from_supply)
        return self._bands[above - 1] if above else None

    def _next_to_parse(self, in_use: _ParsedBand | None) -> _ParsedBand | None:
        while self._unchecked and self._unchecked[0].is_complete:
            self._unchecked.popleft()
        if not self._keeps_all:
            for band in self._bands:
                if band is not in_use and band not in self._unchecked:
                    band.rules.clear()
        if self._unchecked:
            return self._unchecked[0]
        return in_use if in_use and not in_use.is_complete else None
