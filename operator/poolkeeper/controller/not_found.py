"""Says that a pool or job is missing, and which names come close."""

import difflib
from collections.abc import Collection

_NAMES_SHOWN = 5


def not_found(kind: str, name: str, existing: Collection[str]) -> str:
    message = f"{kind} {name} does not exist in this namespace; create it"
    if near := difflib.get_close_matches(name, existing):
        return f"{message}, or did you mean {' or '.join(near)}?"
    return message + (f". There is only: {', '.join(sorted(existing))}" if 0 < len(existing) <= _NAMES_SHOWN else "")
