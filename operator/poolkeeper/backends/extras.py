"""Pass-through fields: they add to a request, and never replace what the operator put there."""

from typing import Any

from poolkeeper.api.conditions import Problem, Reason


def with_extras(ours: Any, extras: Any, path: str, appendable: tuple[str, ...] = ()) -> Any:
    """Merge `extras` into `ours`: objects by key, and lists by position unless their key is `appendable`."""
    if isinstance(ours, dict) and isinstance(extras, dict):
        merged = dict(ours)
        by_plain_key = {plain(key): key for key in ours}
        for key, extra in extras.items():
            our_key = by_plain_key.get(plain(key))
            if our_key is None:
                merged[key] = extra
            elif our_key in appendable and isinstance(extra, list):
                merged[our_key] = [*ours[our_key], *extra]
            else:
                merged[our_key] = with_extras(ours[our_key], extra, f"{path}.{key}", appendable)
        return merged
    if isinstance(ours, list) and isinstance(extras, list) and len(extras) <= len(ours):
        pairs = enumerate(zip(ours, extras, strict=False))
        merged_items = [with_extras(item, extra, f"{path}[{n}]", appendable) for n, (item, extra) in pairs]
        return merged_items + ours[len(extras) :]
    raise owned(path)


def plain(key: str) -> str:
    """Normalise a field's name, since services accept several spellings of one field."""
    return key.replace("_", "").lower()


def owned(path: str) -> Problem:
    """The error for a pass-through field that would replace one that the operator sets."""
    return Problem(
        Reason.INVALID_SPEC,
        f"{path} is set by poolkeeper; remove it, and use the ElasticPool's own field for that setting if there is one",
    )
