"""What the end of a try's output says, and how much of it may be shown."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from poolkeeper.jobs import launcher
from poolkeeper.jobs.task import redact

# How much of each stream a backend should read.
LOG_TAIL_BYTES = 8192
_LINES, _CHARACTERS = 12, 1024
# A shorter part of a Secret's value, such as a lone brace, would mask too much else.
_SHORTEST_PART = 6
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class LastOutput(NamedTuple):
    last_lines: str
    # From the launcher's lines.
    peak_memory: int | None
    staging_cause: str | None


def read_log_tail(streams: Iterable[bytes], secrets: tuple[str, ...]) -> LastOutput:
    """`streams` are the ends of standard output and then of standard error, or of both as one."""
    texts = [_masked(_COLOURS.sub("", stream.decode(errors="replace")), secrets) for stream in streams]
    text = "\n".join(texts)
    peaks = [match["kib"] for match in launcher.PEAK_LINE.finditer(text)]
    causes = [match["cause"] for match in launcher.STAGING_LINE.finditer(text)]
    text = launcher.STAGING_LINE.sub("", launcher.PEAK_LINE.sub("", text))
    lines = [shown for line in text.split("\n") if (shown := _as_a_terminal_shows(line))]
    return LastOutput(
        last_lines="\n".join(lines[-_LINES:])[-_CHARACTERS:],
        peak_memory=int(peaks[-1]) * 1024 if peaks and peaks[-1] else None,
        staging_cause=_as_a_terminal_shows(causes[-1]) if causes else None,
    )


def secret_parts(secrets: tuple[str, ...]) -> tuple[str, ...]:
    """A value may have been printed line by line, or in JSON."""
    lines = (line.strip() for secret in secrets for line in secret.splitlines())
    in_json = (json.dumps(secret, ensure_ascii=only)[1:-1] for secret in secrets for only in (True, False))
    return (*secrets, *in_json, *(line for line in lines if len(line) >= _SHORTEST_PART))


def _masked(text: str, secrets: tuple[str, ...]) -> str:
    """A value may also be cut off where the reading began."""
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
    """A progress bar goes back to the start of its line."""
    last = line.rstrip().split("\r")[-1].expandtabs(4)
    return last if last.isprintable() else "".join(each if each.isprintable() else "?" for each in last)
