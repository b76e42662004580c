"""Turns the file name patterns of --output and --error into a form that a task can fill in with printf."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_SYMBOL = re.compile(r"%(?P<width>[0-9]*)(?P<letter>.?)", re.DOTALL)
_WIDEST = 10
# What only the task knows: its id in the array, that id's last digit, its job id, its restarts, and its node's name.
_NUMBERS_OF_TASK = "abjJr"
_NODE = "N"


class LogFile(NamedTuple):
    """The name of a file for a script's output."""

    printf_format: str
    # For each conversion in the format, the letter of Slurm's symbol.
    letters: list[str]

    @classmethod
    def of(cls, pattern: str, known: Mapping[str, str | int]) -> "LogFile":
        """`known` has the values that are the same for all tasks, by letter."""
        if "\\" in pattern:
            # In Slurm, a backslash turns all symbols off.
            return cls(_as_plain_text(pattern.replace("\\", "")), [])
        letters = []

        def replace(symbol: re.Match[str]) -> str:
            letter = symbol["letter"]
            width = min(int(symbol["width"] or 1), _WIDEST)
            if letter in known:
                value = known[letter]
                return f"{value:0{width}d}" if isinstance(value, int) else _as_plain_text(value)
            if letter and letter in _NUMBERS_OF_TASK + _NODE:
                letters.append(letter)
                return "%s" if letter == _NODE else f"%0{width}d"
            return "%%" if letter == "%" else _as_plain_text(symbol[0])

        return cls(_SYMBOL.sub(replace, pattern), letters)

    @property
    def differs_by_task(self) -> bool:
        return any(letter in "ajJ" for letter in self.letters)

    def with_suffix_for_each_task(self, letter: str) -> "LogFile":
        return LogFile(f"{self.printf_format}.%d", [*self.letters, letter])


def _as_plain_text(text: str) -> str:
    return text.replace("\\", "\\\\").replace("%", "%%")
