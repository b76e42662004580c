"""Parses a formula's text to a syntax tree, within the service's size limits."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, cast

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken, v_args

from poolkeeper.formula import syntax
from poolkeeper.formula.errors import SYNTAX_ERROR, TOO_LONG, FormulaError, Position
from poolkeeper.formula.syntax import AssignmentStatement, Formula, Term

MAX_CHARACTERS = 8192
MAX_STATEMENTS = 100
# Our own limit. It keeps everything that recurses over a tree well inside Python's stack.
MAX_DEPTH = 100

_CHARACTER_HINTS = {
    '"': "a string must end on the line where it starts",
    "'": "strings take double quotes",
    "\\": "quotes are not escaped in a formula",
    "&": "'and' is written &&",
    "|": "'or' is written ||",
    "#": "comments start with //",
    "%": "there is no remainder operator; use a - b * floor(a / b)",
    "[": "there is no indexing; use val(vector, index)",
}


@lru_cache(maxsize=512)
def parse(text: str) -> Formula:
    """Parse a whole formula. Names and types are left to `check` and `evaluate`."""
    statements = _parse(text, "formula")
    if len(statements) > MAX_STATEMENTS:
        cause = f"The formula has {len(statements)} statements; the limit is {MAX_STATEMENTS}"
        raise FormulaError(TOO_LONG, *statements[MAX_STATEMENTS].position, cause)
    return Formula(statements)


def parse_lone_expression(text: str) -> Term:
    return cast(Term, _parse(text, "lone_expression")[0])


def _parse(text: str, start: str) -> tuple[AssignmentStatement | Term, ...]:
    if len(text) > MAX_CHARACTERS:
        first_excess = Position(
            text.count("\n", 0, MAX_CHARACTERS) + 1, MAX_CHARACTERS - text.rfind("\n", 0, MAX_CHARACTERS)
        )
        cause = f"The formula has {len(text)} characters; the limit is {MAX_CHARACTERS}"
        raise FormulaError(TOO_LONG, *first_excess, cause)
    try:
        roots = cast(tuple[AssignmentStatement | Term, ...], _lark().parse(text, start=start))
    except UnexpectedCharacters as error:
        hint = f": {_CHARACTER_HINTS[error.char]}" if error.char in _CHARACTER_HINTS else ""
        cause = f"Unexpected character {error.char!r}{hint}"
        raise FormulaError(SYNTAX_ERROR, error.line, error.column, cause) from None
    except UnexpectedToken as error:
        raise _unexpected_token(error) from None
    for root in roots:
        for node, depth in syntax.walk(root):
            if depth > MAX_DEPTH:
                raise FormulaError(SYNTAX_ERROR, *node.position, f"Nested more than {MAX_DEPTH} levels deep")
    return roots


def _unexpected_token(error: UnexpectedToken) -> FormulaError:
    token = error.token
    if token.type == "$END":
        # Lark gives the end of the input the extent of the last token.
        found = "end of input"
        position = Position(token.end_line or 1, token.end_column or 1)
    else:
        found = repr(str(token))
        position = _position(token)
    # LALR merges states, so `expected` overstates; `accepts` tries each terminal on the real stack.
    accepted = error.accepts or error.expected
    if "NUMBER" in accepted:
        wanted = "a value"
    elif "NAME" in accepted:
        wanted = "a name"
    else:
        closers = {"RPAR": "')'", "COLON": "':'", "SEMICOLON": "';'"}
        wanted = " or ".join(["an operator", *(text for name, text in closers.items() if name in accepted)])
    hint = " (equality is written ==)" if token == "=" and "EQ" in accepted else ""
    return FormulaError(SYNTAX_ERROR, *position, f"Unexpected {found}: expected {wanted}{hint}")


def _position(token: Token) -> Position:
    return Position(token.line or 1, token.column or 1)


@cache
def _lark() -> Lark:
    grammar = files("poolkeeper.formula").joinpath("grammar.lark").read_text(encoding="utf-8")
    # A transformer given here runs at each reduction, so building the tree needs no recursion.
    return Lark(grammar, parser="lalr", lexer="basic", start=["formula", "lone_expression"], transformer=_TreeBuilder())


def _groups(parts: Sequence[Any], size: int) -> "zip[tuple[Any, ...]]":
    return zip(*(parts[offset::size] for offset in range(size)), strict=True)


@v_args(inline=True)
class _TreeBuilder(Transformer[Token, Any]):
    """Builds the syntax tree. Lark calls the method that is named after each rule of grammar.lark."""

    def formula(self, *nodes: AssignmentStatement | Term) -> tuple[AssignmentStatement | Term, ...]:
        return nodes

    lone_expression = arguments = formula

    def assignment(self, name: Token, value: Term) -> AssignmentStatement:
        return AssignmentStatement(_position(name), str(name), value)

    def expression(self, *parts: Any) -> Term:
        cases = tuple(syntax.Case(_position(mark), test, result) for test, mark, result in _groups(parts[:-1], 3))
        return syntax.Conditional(parts[0].position, cases, parts[-1])

    def either(self, first: Term, *rest: Any) -> Term:
        links = tuple(syntax.Link(_position(sign), str(sign), operand) for sign, operand in _groups(rest, 2))
        return syntax.Chain(first.position, first, links)

    both = equality = ordering = sum = product = either

    def prefix(self, sign: Token, operand: Term) -> Term:
        return syntax.Prefix(_position(sign), str(sign), operand)

    def member(self, owner: Term, name: Token) -> Term:
        return syntax.Member(_position(name), owner, str(name))

    def method_call(self, owner: Term, name: Token, opening: Token, arguments: tuple[Term, ...]) -> Term:
        return syntax.MethodCall(_position(opening), owner, str(name), arguments)

    def number(self, digits: Token) -> Term:
        if math.isinf(value := float(digits)):
            raise FormulaError(SYNTAX_ERROR, *_position(digits), "The number is too large")
        return syntax.Literal(_position(digits), value)

    def string(self, quoted: Token) -> Term:
        return syntax.Literal(_position(quoted), quoted[1:-1])

    def name(self, name: Token) -> Term:
        return syntax.Name(_position(name), str(name))

    def call(self, name: Token, _opening: Token, arguments: tuple[Term, ...]) -> Term:
        return syntax.Call(_position(name), str(name), arguments)

    def group(self, _opening: Token, inner: Term) -> Term:
        return inner
