"""Converts sizes, durations and indexes from the forms that Slurm users type to the forms that a manifest takes."""

import re

NO_TIME_LIMIT = "0s"
_NUMBER = r"(?P<number>[0-9]+(?:\.[0-9]+)?)"
_TIME_UNITS = {
    "d": ("d", "day", "days"),
    "h": ("h", "hr", "hrs", "hour", "hours"),
    "m": ("m", "min", "mins", "minute", "minutes"),
    "s": ("s", "sec", "secs", "second", "seconds"),
    "ms": ("ms",),
}
_UNIT_OF = {word: unit for unit, words in _TIME_UNITS.items() for word in words}


def size(text: str) -> str:
    """As in Slurm, 4G and 4GB mean 4Gi. A bare number is refused: Slurm takes it for MiB, and Kubernetes for bytes."""
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{text} has no unit; write it like {text}M or 4G")
    if not (found := re.fullmatch(rf"{_NUMBER} ?(?P<unit>[KMGT])i?B?", text, re.IGNORECASE)):
        raise ValueError(f"write {text!r} like 500M, 4G or 4Gi")
    return f"{found['number']}{found['unit'].upper()}i"


def cores(text: str) -> str:
    if not (found := re.fullmatch(rf"{_NUMBER}(?:(?P<milli>m)| ?(?:cores?|v?cpus?))?", text, re.IGNORECASE)):
        raise ValueError(f"write {text!r} like 2, 0.5 or 500m")
    return found["number"] + ("m" if found["milli"] else "")


def duration(text: str) -> str:
    """Takes forms such as 90min, and Slurm's too: minutes, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if clock := re.fullmatch(r"(?:(?P<days>[0-9]+)-)?(?P<rest>[0-9]+(?::[0-9]+){0,2})", text):
        parts = clock["rest"].split(":")
        units = "hms" if clock["days"] or len(parts) == 3 else "ms"
        amounts = [(clock["days"] or "0", "d"), *zip(parts, units, strict=False)]
        return "".join(f"{int(amount)}{unit}" for amount, unit in amounts if int(amount)) or "0s"
    part = re.compile(rf" *{_NUMBER} *(?P<unit>[a-z]+)")
    found = list(part.finditer(text.lower()))
    if not found or part.sub("", text.lower()) or any(match["unit"] not in _UNIT_OF for match in found):
        raise ValueError(f"write {text!r} like 90min, 1h30m or 01:30:00")
    return "".join(match["number"] + _UNIT_OF[match["unit"]] for match in found)


def indexes(text: str) -> str:
    text = re.sub(r"\s*([-,])\s*", r"\1", text.strip("[] ")).replace(" ", ",").strip(",")
    if not re.fullmatch(r"[0-9]{1,7}(-[0-9]{1,7})?(,[0-9]{1,7}(-[0-9]{1,7})?)*", text):
        raise ValueError(f"write {text!r} like 6,18 or 0-9")
    return text


def time_limit(text: str) -> str:
    """As in Slurm, a limit of zero, UNLIMITED or INFINITE means that there is none."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return NO_TIME_LIMIT
    limit = duration(text)
    return limit if re.search("[1-9]", limit) else NO_TIME_LIMIT
