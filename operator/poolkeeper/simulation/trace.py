"""How many spot nodes can be had over time."""

import json
import math
import random
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from poolkeeper.api.model import explain

_GAP = 300
_SYNTHETIC_DAYS = 14
_MEAN_SPELL = 7200


@dataclass(frozen=True)
class Trace:
    """The number of spot nodes that can be had, at intervals of `gap` seconds. A trace starts over when it runs out."""

    gap: float
    nodes: tuple[int, ...]

    @property
    def seconds(self) -> float:
        return self.gap * len(self.nodes)

    def at(self, seconds: float) -> int:
        return self.nodes[int(seconds // self.gap) % len(self.nodes)]

    def starting_at(self, seconds: float) -> "Trace":
        tick = int(seconds // self.gap) % len(self.nodes)
        return Trace(self.gap, self.nodes[tick:] + self.nodes[:tick])

    def scaled_to(self, most: int) -> "Trace":
        peak = max(1, *self.nodes)
        return Trace(self.gap, tuple(round(count * most / peak) for count in self.nodes))

    def part(self, start: float, end: float) -> "Trace":
        return Trace(self.gap, self.nodes[int(start // self.gap) : int(end // self.gap)])


class _Metadata(BaseModel):
    gap_seconds: Annotated[float, Field(ge=1, allow_inf_nan=False)]


class _File(BaseModel):
    metadata: _Metadata
    data: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]


def parse_trace(text: str) -> Trace:
    """Read a trace from JSON. Raises ValueError."""
    try:
        file = _File.model_validate(json.loads(text))
    except ValidationError as error:
        raise ValueError(explain(error, "trace")) from None
    except RecursionError:
        raise ValueError("it is nested too deeply to be a trace") from None
    return Trace(file.metadata.gap_seconds, tuple(file.data))


def synthetic_trace(most: int, seed: int, gradual: bool = False) -> Trace:
    """Draw spells of plenty, of shortage and of no spot at all, each two hours long on average.

    With `gradual`, nodes come and go a few at a time.
    """
    rand = random.Random(seed)
    nodes = [most]
    level = most
    stride = math.ceil(most / 16)
    for _ in range(_SYNTHETIC_DAYS * 86400 // _GAP):
        if rand.random() < _GAP / _MEAN_SPELL:
            level = rand.choice([most, most, rand.randint(0, most), rand.randint(0, most), 0])
        if gradual:
            change = min(max(level - nodes[-1], -stride), stride)
            nodes.append(nodes[-1] + change)
        else:
            nodes.append(level)
    return Trace(_GAP, tuple(nodes))
