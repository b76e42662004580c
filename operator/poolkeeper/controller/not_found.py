"""Says that a pool or job is missing, and which names come close."""

import difflib
from bisect import bisect
from collections.abc import Collection

_NAMES_SHOWN = 5
_NEIGHBOURS = 3


def _candidates(name: str, existing: Collection[str]) -> set[str]:
    """The names worth comparing, since all would take too long. A mistyped name begins or ends like the right one."""
    if len(existing) <= 4 * _NEIGHBOURS:
        return set(existing)
    by_prefix = _neighbours(name, list(existing))
    by_suffix = _neighbours(name[::-1], [other[::-1] for other in existing])
    return {*by_prefix, *(backwards[::-1] for backwards in by_suffix)}


def _neighbours(name: str, others: list[str]) -> list[str]:
    others.sort()
    place = bisect(others, name)
    return others[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]


def not_found(kind: str, name: str, existing: Collection[str]) -> str:
    message = f"{kind} {name} does not exist in this namespace; create it"
    if near := difflib.get_close_matches(name, _candidates(name, existing)):
        return f"{message}, or did you mean {' or '.join(near)}?"
    if 0 < len(existing) <= _NAMES_SHOWN:
        return message + f". There is only: {', '.join(sorted(existing))}"
    return message
