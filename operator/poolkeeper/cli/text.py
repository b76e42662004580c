"""Formats text for a terminal or a log."""

from collections.abc import Iterator, Sequence


def printable(text: str) -> str:
    """Escapes control characters, so that a user's text can't pose as another line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def owner_cell(owner: str | None) -> str:
    return printable(owner or "(none)")


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def table_lines(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """A plain table, as kubectl prints one."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
