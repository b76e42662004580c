"""A ledger as bytes: JSON, compressed. Earlier formats are read, and only the latest is written."""

import json
import zlib
from typing import Any

from pydantic import TypeAdapter

from poolkeeper.jobs.ledger import Ledger, Usage

_CODEC = TypeAdapter(Ledger)
# Format 1 kept Google's records in the ledger itself. They are version 1 of that backend's provider state.
_GOOGLE_FIELDS = ("waves", "failed_starts", "silences")


def encode(ledger: Ledger) -> bytes:
    return zlib.compress(_CODEC.dump_json(ledger, exclude_defaults=True), level=1)


def decode(stored: bytes, uid: str, created: float) -> Ledger:
    """Raises ValueError if the ledger is damaged or too new. `uid` and `created` are for format 1, which lacks them."""
    try:
        fields = json.loads(zlib.decompress(stored))
        if fields["format"] == 1:
            fields = _from_format_1(fields) | {"uid": uid, "created": created}
        ledger = _CODEC.validate_python(fields)
        if longest := fields.get("longest_interrupted"):
            _keep_longest_interrupted(ledger, float(longest))
        _open_bills_of_running_waves(ledger)
        return ledger
    except (zlib.error, LookupError, TypeError, AttributeError) as error:
        raise ValueError(error) from error


def _keep_longest_interrupted(ledger: Ledger, seconds: float) -> None:
    """Earlier releases stored one longest interrupted run for the whole job. Give it to one interrupted task."""
    if interrupted := next(iter(ledger.interruptions.by_count.values()), None):
        ledger.usage = ledger.usage or Usage()
        ledger.usage.earlier[interrupted.min()] = seconds


def _open_bills_of_running_waves(ledger: Ledger) -> None:
    """Earlier releases charged for Google's VMs poll by poll, and didn't record how much of that was for which wave."""
    usage = ledger.usage
    if not usage or not usage.spend or any(pool_usage.charged_until for pool_usage in usage.parts.values()):
        return
    for share in ledger.shares.values():
        if share.backend == "google":
            usage.open_bills |= {int(wave["number"]): None for wave in share.note.get("waves", ())}


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    new = old | {"format": 2, "next_serial": old.get("next_wave", 0)}
    # Without a pool's uid, no backend had heard of the job's tasks.
    if pool_uid := old.get("pool_uid"):
        share: dict[str, Any] = {"backend": "google" if new["next_serial"] else ""}
        if "submitted" in old:
            share["submitted"] = old["submitted"]
        if provider_state := {name: old[name] for name in _GOOGLE_FIELDS if name in old}:
            share["note"] = {"version": 1, **provider_state}
        new["shares"] = {pool_uid: share}
    if verdict := old.get("verdict"):
        new["verdict"] = dict(zip(("reason", "message"), verdict, strict=True))
    durations = old.get("durations", {})
    new["durations"] = [durations.get(name, 0) for name in ("count", "total", "squares")]
    new["recent_failures"] = [
        failure | {"exit_code": failure.get("exitCode")} for failure in old.get("recent_failures", [])
    ]
    return new
