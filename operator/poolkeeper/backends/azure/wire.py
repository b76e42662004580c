"""How Azure spells errors, times and metadata."""

import functools
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from pydantic import TypeAdapter

Json = dict[str, Any]

_DURATION = TypeAdapter(timedelta)


def epoch(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


@functools.lru_cache(maxsize=64)
def seconds(duration: str) -> float:
    return _DURATION.validate_strings(duration).total_seconds()


def metadata(body: Json) -> dict[str, str]:
    return {item["name"]: item["value"] for item in body.get("metadata") or []}


def metadata_items(values: Mapping[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in values.items()]


def describe(error: Json) -> str:
    """Azure has several shapes of error. The request id is left out, so that a repeated error has the same text."""
    message = error.get("message") or ""
    text = message.get("value", "") if isinstance(message, dict) else message
    pairs = error.get("values") or error.get("details") or error.get("errorDetails") or []
    details = "; ".join(f"{pair.get('key') or pair.get('name')}: {pair.get('value')}" for pair in pairs)
    gist, _, _ = text.partition("RequestId")
    return f"{error.get('code')}: {gist.strip()}" + (f" ({details})" if details else "")
