"""Says that a pool or job is missing, and which names come close."""

import difflib
from bisect import bisect
from collections.abc import Collection

_NAMES_SHOWN = 5
_NEIGHBOURS = 3


def _candidates(name: str, existing: Collection[str]) -> set[str]:
    """To compare with every name takes too long. A mistyped name begins or ends as the right one does."""
    if len(existing) <= 4 * _NEIGHBOURS:
        return set(existing)
    by_ending = _neighbours(name[::-1], [each[::-1] for each in existing])
    return {*_neighbours(name, list(existing)), *(each[::-1] for each in by_ending)}


def _neighbours(name: str, others: list[str]) -> list[str]:
    others.sort()
    place = bisect(others, name)
    return others[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]


def not_found(kind: str, name: str, existing: Collection[str]) -> str:
    message = f"{kind} {name} does not exist in this namespace; create it"
    if near := difflib.get_close_matches(name, _candidates(name, existing)):
        return f"{message}, or did you mean {' or '.join(near)}?"
    return message + (f". There is only: {', '.join(sorted(existing))}" if 0 < len(existing) <= _NAMES_SHOWN else "")
