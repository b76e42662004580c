"""Quantities and durations as Kubernetes writes them."""

import contextlib
import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import durationpy
from pydantic import BeforeValidator, Field, WithJsonSchema

from poolkeeper.api import spellings

_NUMBER = r"([0-9]+(\.[0-9]*)?|\.[0-9]+)"
_POSITIVE = r"(0*[1-9][0-9]*(\.[0-9]*)?|0*\.[0-9]*[1-9][0-9]*)"
_DURATION = r"^([0-9]{1,6}(\.[0-9]+)?(ms|s|m|h|d))+$"
_NEGATIVE = rf"-{_NUMBER}[A-Za-z]*"
UNLIMITED = 2**62


def scalar(**limits: Any) -> WithJsonSchema:
    """A number or a string. Kubernetes' int-or-string would refuse `0.5`, so the schema has no type."""
    return WithJsonSchema(
        {
            "x-kubernetes-preserve-unknown-fields": True,
            "not": {"enum": [True, False, [], {}]},
            "maxItems": 0,
            "maxProperties": 0,
            **limits,
        }
    )


def _spelled_like(pattern: str, *examples: str) -> list[dict[str, Any]]:
    """Schema alternatives that accept the pattern, and show the examples when a value is refused.

    CEL rules can't see a field that has no type, so no rule can give the message. But the API server reports the first
    alternative that fails, so its error shows the examples in place of the pattern.
    """
    return [{"enum": list(examples)}, {"pattern": pattern}]


def _parser(
    pattern: str,
    example: str,
    respell: Callable[[str], str],
    convert: Callable[[str], float],
    out_of_range: Mapping[str, str],
) -> BeforeValidator:
    """`out_of_range` has the patterns of values that are well written but not allowed, each with its message."""

    def parse(value: object) -> float:
        if re.fullmatch(pattern, str(value)):
            return convert(str(value))
        for refused, message in out_of_range.items():
            if re.fullmatch(refused, str(value)):
                raise ValueError(message)
        advice = f"like {example}"
        with contextlib.suppress(ValueError):
            if re.fullmatch(pattern, meant := respell(str(value))):
                advice = f"as {meant}"
        raise ValueError(f"write it {advice}")

    return BeforeValidator(parse)


def _quantity(text: str, scale: int = 1) -> int:
    # The kubernetes package takes a third of a second to import, and most commands parse no quantity.
    from kubernetes.utils import parse_quantity

    whole: int = math.ceil(parse_quantity(text) * scale)
    return whole


def _seconds(text: str) -> float:
    return float(durationpy.from_str(text).total_seconds())


_CPU = rf"^{_POSITIVE}m?$"
# `512m` is half a byte, and always a slip for `512Mi`.
_BYTES = rf"^{_NUMBER}([KMGTP]i|[kMGTP]|[eE]\+?[0-9]{{1,2}})?$"


def is_size(text: str) -> bool:
    """Whether a manifest would take the text as a size in bytes."""
    return re.fullmatch(_BYTES, text) is not None


Millicores = Annotated[
    int,
    _parser(
        _CPU,
        "2, 0.5 or 500m",
        spellings.cores,
        lambda text: _quantity(text, 1000),
        out_of_range={rf"-?{_NUMBER}m?": "must be more than 0"},
    ),
    scalar(anyOf=_spelled_like(_CPU, "2", "0.5", "500m", "or any other number"), exclusiveMinimum=0, maxLength=16),
]
Bytes = Annotated[
    int,
    _parser(_BYTES, "512Mi or 4Gi", spellings.size, _quantity, out_of_range={_NEGATIVE: "must not be negative"}),
    scalar(
        anyOf=_spelled_like(_BYTES, "4Gi", "512Mi", "4G", "or any number with Mi, Gi, Ti, M, G or T"),
        minimum=0,
        maxLength=24,
    ),
]
# Longer words come first, so that `seconds` is replaced before `sec`.
_UNIT_WORDS = (
    "seconds",
    "minutes",
    "hours",
    "days",
    "minute",
    "hour",
    "secs",
    "mins",
    "hrs",
    "day",
    "sec",
    "min",
    "hr",
)
_RESPELLED = "self.lowerAscii().replace(' ', '')" + "".join(f".replace('{word}', '{word[0]}')" for word in _UNIT_WORDS)
_IS_DURATION = {
    "rule": f"self.matches(r'{_DURATION}')",
    "message": "write it like 90s, 10m or 1h30m",
    # An empty result falls back to the message.
    "messageExpression": f"{_RESPELLED}.matches(r'{_DURATION}') ? 'write it as ' + {_RESPELLED} : ''",
}
_NOT_ZERO = {"rule": "self.matches('[1-9]')", "message": "must not be 0"}


def _duration_schema(*rules: dict[str, str]) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "maxLength": 32, "x-kubernetes-validations": list(rules)})


_duration = _parser(
    _DURATION,
    "90s, 10m or 1h30m",
    spellings.duration,
    _seconds,
    out_of_range={
        _NEGATIVE: "must not be negative",
        r"([0-9]+(\.[0-9]+)?(ms|s|m|h|d))+": "each number in it may have six digits at most; use a larger unit",
    },
)
Seconds = Annotated[float, _duration, _duration_schema(_IS_DURATION)]
PositiveSeconds = Annotated[float, Field(gt=0), _duration, _duration_schema(_IS_DURATION, _NOT_ZERO)]


def written(value: str) -> Any:
    """Hides a default's type from mypy, so that the default can be given as a user would write it."""
    return value


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    if not minutes:
        return f"{seconds:.3g}s"
    return f"{minutes}m{rest:02}s" if rest else f"{minutes}m"


def format_bytes(size: int) -> str:
    for suffix, unit in (("Gi", 2**30), ("Mi", 2**20), ("Ki", 2**10)):
        if size >= unit:
            return f"{size / unit:g}{suffix}"
    return str(size)


class Resources(NamedTuple):
    """An amount of CPU in millicores, memory in bytes, and GPUs."""

    cpu: int = 0
    memory: int = 0
    gpu: int = 0

    @property
    def cores(self) -> float:
        return self.cpu / 1000

    def plus(self, other: "Resources", times: int = 1) -> "Resources":
        return Resources(self.cpu + other.cpu * times, self.memory + other.memory * times, self.gpu + other.gpu * times)

    def minus(self, other: "Resources") -> "Resources":
        return Resources(self.cpu - other.cpu, self.memory - other.memory, self.gpu - other.gpu)

    def fits(self, room: "Resources") -> bool:
        return self.cpu <= room.cpu and self.memory <= room.memory and self.gpu <= room.gpu

    def times_in(self, room: "Resources") -> int:
        """How many requests of this size fit in `room`."""
        return min(have // need for need, have in zip(self, room, strict=True) if need)

    def excess_over(self, limit: "Resources", ours: str = "requested", theirs: str = "on a node") -> str:
        """Describes each resource of which this is more than `limit`. Empty if there is none."""
        shown: dict[str, Callable[[int], str]] = {"cpu": lambda n: f"{n / 1000:g}", "memory": format_bytes, "gpu": str}
        return ", ".join(
            f"{name} {show(need)} {ours}, {show(have)} {theirs}"
            for (name, show), need, have in zip(shown.items(), self, limit, strict=True)
            if need > have
        )
