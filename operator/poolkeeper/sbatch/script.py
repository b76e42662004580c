"""Reads an sbatch script: its #SBATCH lines, and what its commands expect of Slurm."""

import codecs
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.sbatch.options import Option, read_options

MAX_SCRIPT_BYTES = 256 * 2**10
_DIRECTIVE = "#SBATCH"
# What can stand before a command's name.
_COMMAND_START = r"(?:^|[;&|({`]|\b(?:then|do|else|time|exec|eval|if)\s)\s*(?:\w+=\S*\s+)*"
_LOADS_NOTHING = re.compile(r"(-\S+\s+)*(purge|list|reset|unload|avail)\b|\s*$")
_HERE_DOCUMENT = re.compile(r"(?<!<)<<-?\s*[\\'\"]?(?P<end>[A-Za-z_]\w*)")
_VARIABLE = re.compile(r"\$\{?[#!]?([A-Za-z_][A-Za-z0-9_]*)")


@dataclass(frozen=True)
class SbatchScript:
    """An sbatch script, with Unix line ends."""

    name: str
    content: bytes
    options: list[Option]
    # The numbers of the #SBATCH lines that sbatch would take for comments.
    unread_lines: list[int]

    @classmethod
    def read(cls, path: Path) -> "SbatchScript":
        with path.open("rb") as file:
            content = file.read(MAX_SCRIPT_BYTES + 1)
        if len(content) > MAX_SCRIPT_BYTES:
            raise Problem(Reason.INVALID_FILES, f"{path} is larger than a script may be, {MAX_SCRIPT_BYTES} bytes")
        return cls.of(path.name, content)

    @classmethod
    def of(cls, name: str, content: bytes) -> "SbatchScript":
        content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        if b"\0" in content:
            raise Problem(Reason.INVALID_FILES, f"{name} is not plain text; save it as UTF-8")
        if not re.match(rb"#! ?/\S[^\r\n]*(\n|$)", content):
            raise Problem(Reason.INVALID_FILES, f"{name} must start with its interpreter, in a line like #!/bin/bash")
        options: list[Option] = []
        unread_lines = []
        is_in_header = True
        for number, line in _numbered_lines(content):
            if line.startswith(_DIRECTIVE) and is_in_header:
                options += read_options(line.removeprefix(_DIRECTIVE), f"{name}, line {number}")
            elif line.lstrip().startswith(_DIRECTIVE):
                unread_lines.append(number)
            elif line.strip() and not line.lstrip().startswith("#"):
                is_in_header = False
        if not options and re.search(rb"^#(PBS|BSUB|\$) +-", content, re.MULTILINE):
            raise Problem(Reason.INVALID_FILES, f"{name} is for another scheduler; write its options as #SBATCH lines")
        return cls(name, content, options, unread_lines)

    def calls_of(self, command: str) -> list[tuple[str, str]]:
        """Each place where the script seems to call a command that matches the pattern, with the arguments."""
        call = re.compile(rf"{_COMMAND_START}(?:{command})(?:\s+(?P<arguments>[^;&|]*)|$)")
        return [
            (f"{self.name}, line {number}", found["arguments"] or "")
            for number, line in _command_lines(self.content)
            for found in call.finditer(line)
        ]

    @property
    def module_loads(self) -> list[str]:
        """The places where the script loads a module, as opposed to listing or unloading them."""
        return [place for place, arguments in self.calls_of("module|ml") if not _LOADS_NOTHING.match(arguments)]

    @property
    def runs_in_bash(self) -> bool:
        interpreter = self.content.partition(b"\n")[0][2:].split()
        return any(os.path.basename(os.path.realpath(word)) == b"bash" for word in interpreter)

    @property
    def variable_names(self) -> set[str]:
        commands = (line for _, line in _numbered_lines(self.content) if not line.lstrip().startswith("#"))
        return {name for line in commands for name in _VARIABLE.findall(line)}

    @property
    def demands(self) -> list[str]:
        """All that `submit` takes from the script. A reload can't change these, since they became the job's fields."""
        options = [f"--{option.name}={option.value}" for option in self.options]
        return [*options, *(["module load"] if self.module_loads else [])]


def _command_lines(content: bytes) -> Iterator[tuple[int, str]]:
    """The lines that are neither comments nor the text of a here-document."""
    lines = list(_numbered_lines(content))
    # `<<` may also be a shift, and then no line ends the supposed here-document.
    last_places = {line.strip(): number for number, line in lines}
    end_word = None
    for number, line in lines:
        if end_word:
            end_word = None if line.strip() == end_word else end_word
        elif not line.lstrip().startswith("#"):
            yield number, line
            if (found := _HERE_DOCUMENT.search(line)) and last_places.get(found["end"], 0) > number:
                end_word = found["end"]


def _numbered_lines(content: bytes) -> Iterator[tuple[int, str]]:
    return enumerate(content.decode(errors="replace").split("\n"), 1)
