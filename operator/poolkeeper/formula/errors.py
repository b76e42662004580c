"""What goes wrong with a formula, and where."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple

SYNTAX_ERROR = "AutoScalingFormulaSyntaxError"
TOO_LONG = "AutoScalingFormulaTooLong"
EVALUATION_ERROR = "AutoScalingFormulaEvaluationError"
INSUFFICIENT_SAMPLES = "InsufficientSampleData"


class Position(NamedTuple):
    """A place in a formula's text. Lines and columns count from 1."""

    line: int
    column: int


class FormulaError(Exception):
    """A formula can't be parsed or evaluated. `code` is the one Azure Batch uses."""

    def __init__(self, code: str, line: int, column: int, cause: str) -> None:
        super().__init__(code, line, column, cause)
        self.code = code
        self.line = line
        self.column = column
        self.cause = cause

    def __str__(self) -> str:
        return f"Line {self.line}, Col {self.column}: {self.cause}"


@dataclass(frozen=True, order=True)
class FormulaWarning:
    """A formula is valid, but probably doesn't do what its author wants."""

    line: int
    column: int
    code: str
    message: str

    def __str__(self) -> str:
        return f"Line {self.line}, Col {self.column}: {self.message} [{self.code}]"


class Fault(Exception):
    """An error raised by code that sees only values. The code that walks the tree adds the position, with `at`."""

    def __init__(self, cause: str, code: str = EVALUATION_ERROR) -> None:
        super().__init__(cause)
        self.cause = cause
        self.code = code

    def at(self, position: Position) -> FormulaError:
        return FormulaError(self.code, *position, self.cause)


def closest_name(name: str, known: Iterable[str], cutoff: float = 0.75) -> str | None:
    """The known name that `name` is probably a typo of. Case and the dollar sign don't count."""
    spellings = {candidate.lstrip("$").lower(): candidate for candidate in sorted(known)}
    matches = get_close_matches(name.lstrip("$").lower(), spellings, n=1, cutoff=cutoff)
    return spellings[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    match = closest_name(name, known)
    return f" (did you mean {match}?)" if match else ""
