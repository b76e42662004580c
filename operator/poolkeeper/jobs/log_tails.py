"""Reads the tail of a try's log: the launcher's lines, and the last lines of output with secrets masked."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from poolkeeper.jobs import launcher
from poolkeeper.jobs.task import redact

# How much of each stream a backend should read.
LOG_TAIL_BYTES = 8192
_LINES = 12
_CHARACTERS = 1024
# A shorter part of a Secret's value, such as a lone brace, would mask too much else.
_SHORTEST_PART = 6
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class LogTail(NamedTuple):
    """Holds what was found at the end of a try's output."""

    last_lines: str
    # These two come from the lines that the launcher prints.
    peak_memory: int | None
    staging_cause: str | None


def read_log_tail(streams: Iterable[bytes], secrets: tuple[str, ...]) -> LogTail:
    """`streams` are the ends of standard output and then of standard error, or of both as one."""
    texts = [_masked(_COLOURS.sub("", stream.decode(errors="replace")), secrets) for stream in streams]
    text = "\n".join(texts)
    peaks = [match["kib"] for match in launcher.PEAK_LINE.finditer(text)]
    causes = [match["cause"] for match in launcher.STAGING_LINE.finditer(text)]
    text = launcher.STAGING_LINE.sub("", launcher.PEAK_LINE.sub("", text))
    lines = [shown for line in text.split("\n") if (shown := _as_a_terminal_shows(line))]
    return LogTail(
        last_lines="\n".join(lines[-_LINES:])[-_CHARACTERS:],
        peak_memory=int(peaks[-1]) * 1024 if peaks and peaks[-1] else None,
        staging_cause=_as_a_terminal_shows(causes[-1]) if causes else None,
    )


def secret_parts(secrets: tuple[str, ...]) -> tuple[str, ...]:
    """The texts to mask. A Secret's value may have been printed whole, line by line, or in JSON."""
    lines = (line.strip() for secret in secrets for line in secret.splitlines())
    in_json = (json.dumps(secret, ensure_ascii=only)[1:-1] for secret in secrets for only in (True, False))
    return (*secrets, *in_json, *(line for line in lines if len(line) >= _SHORTEST_PART))


def _masked(text: str, secrets: tuple[str, ...]) -> str:
    """Masks the secrets, including one whose start was cut off where the log tail begins."""
    parts = secret_parts(secrets)
    text = text.lstrip("\N{REPLACEMENT CHARACTER}")
    if cut_off := max((_overlap(part, text) for part in parts), default=0):
        text = "[hidden]" + text[cut_off:]
    return redact(text, parts)


def _overlap(secret: str, text: str) -> int:
    """The length of the longest end of `secret` that `text` starts with."""
    start = text[:_SHORTEST_PART]
    at = secret.find(start) if len(start) == _SHORTEST_PART else -1
    while at >= 0 and not text.startswith(secret[at : at + len(text)]):
        at = secret.find(start, at + 1)
    return len(secret) - at if at >= 0 else 0


def _as_a_terminal_shows(line: str) -> str:
    """Keeps only the text after the last carriage return, with which a progress bar redraws its line."""
    last = line.rstrip().split("\r")[-1].expandtabs(4)
    if last.isprintable():
        return last
    return "".join(character if character.isprintable() else "?" for character in last)
