"""The Azure Batch autoscale formula language: parse, check and evaluate it offline."""

from poolkeeper.formula.checker import check
from poolkeeper.formula.errors import FormulaError, FormulaWarning
from poolkeeper.formula.evaluator import Evaluation, evaluate
from poolkeeper.formula.expression import Expression, parse_expression
from poolkeeper.formula.parser import parse
from poolkeeper.formula.results import unchanged_results
from poolkeeper.formula.state import PoolState
from poolkeeper.formula.syntax import Formula

__all__ = [
    "Evaluation",
    "Expression",
    "Formula",
    "FormulaError",
    "FormulaWarning",
    "PoolState",
    "check",
    "evaluate",
    "parse",
    "parse_expression",
    "unchanged_results",
]
