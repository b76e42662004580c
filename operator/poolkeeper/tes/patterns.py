"""Turns an output's wildcards into patterns for a shell's `case`, one for each level of folders.

TES asks for POSIX patterns. Nextflow sends Java's, which add `**` and `{bai,csi}`, so those are taken too.
"""

import re
import shlex
from typing import NamedTuple

from poolkeeper.tes.locations import shown
from poolkeeper.tes.request import TaskRefused

# As a whole level, this stands for any number of folders, or none.
ANY_FOLDERS = "**"
_MOST_ALTERNATIVES = 256
_BRACES = re.compile(r"(?<!\\)\{([^{}]*)\}")
_STARS_IN_A_NAME = re.compile(r"(?<=[^/*])\*{2,}|\*{2,}(?=[^/*])|\*{2,}$")
_CLASS = r"\[:[a-z]+:\]"
_TOKEN = re.compile(
    rf"\\(?P<escaped>.)|(?P<wildcard>\*+|\?)|\[(?P<negated>[!^]?)(?P<members>({_CLASS}|[^\]\[])+)\]|.", re.DOTALL
)
_SPECIAL = re.compile(r"[*?\[{\\]")


class OutputPattern(NamedTuple):
    """A pattern without braces."""

    # The deepest folder that holds every match.
    folder: str
    # The pattern of each name below that folder.
    levels: list[str]


def has_wildcards(path: str) -> bool:
    return _SPECIAL.search(path) is not None


def fixed_folder(path: str) -> str:
    """The folder in front of the first wildcard, without a final slash."""
    return _SPECIAL.split(path, maxsplit=1)[0].rpartition("/")[0]


def output_patterns(path: str, prefix: str) -> list[OutputPattern]:
    """The folder that `prefix` names is no pattern, whatever characters it has."""
    base = prefix if path.startswith(f"{prefix}/") else prefix.rpartition("/")[0]
    found = []
    for pattern in dict.fromkeys(_alternatives(path.removeprefix(base))):
        if ".." in pattern.split("/"):
            raise TaskRefused(f"{shown(path)} climbs out of its folder; write it without ..")
        folder = fixed_folder(pattern)
        found.append(OutputPattern(base + folder, list(filter(None, pattern.removeprefix(folder).split("/")))))
    return found


def _alternatives(path: str) -> list[str]:
    """Patterns that together match the same, with no braces, and with `**` only as a whole level."""
    done: list[str] = []
    pending = [path]
    for _ in range(_MOST_ALTERNATIVES):
        pattern = pending.pop()
        if found := _BRACES.search(pattern):
            choices = found[1].split(",")[:_MOST_ALTERNATIVES]
        elif found := _STARS_IN_A_NAME.search(pattern):
            # A folder that matches is published whole, so at the end one star is enough.
            choices = ["*"] if found.end() == len(pattern) else ["*", f"*/{ANY_FOLDERS}/*"]
        if found:
            pending += [pattern[: found.start()] + choice + pattern[found.end() :] for choice in choices]
        else:
            done.append(pattern)
        if not pending:
            return done
    raise TaskRefused(f"{shown(path)} stands for too many patterns; use fewer braces")


def for_case(level: str) -> str:
    """The pattern of one name as shell text, in which all but the wildcards is quoted."""
    pieces = []
    plain = ""
    for token in _TOKEN.finditer(level):
        if token["wildcard"]:
            special = token["wildcard"][0]
        elif token["members"]:
            members = "".join(map(_as_member, re.findall(f"{_CLASS}|.", token["members"])))
            special = f"[{'!' if token['negated'] else ''}{members}]"
        else:
            plain += token["escaped"] or token[0]
            continue
        pieces += [shlex.quote(plain), special]
        plain = ""
    return "".join([*pieces, shlex.quote(plain)])


def _as_member(member: str) -> str:
    """Inside brackets, a class such as [:digit:] and the dash of a range have to stay bare."""
    if len(member) > 1 or member == "-" or member.isalnum():
        return member
    return f"\\{member}"
