"""Builds a pool's spec, and its Secrets, from the flags of `poolkeeper pool create` and `poolkeeper pool set`."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import click
from pydantic import ValidationError

from poolkeeper.api import names
from poolkeeper.api.model import explain
from poolkeeper.api.pool import PoolSpec
from poolkeeper.cli import key_files
from poolkeeper.controller.cluster import Body

BACKENDS = ("azure", "google", "kubernetes", "local")
_CLOUD_DEFAULTS = {"azure": "Standard_D4ds_v5", "google": "n2-standard-4"}
_CLOUD_MAX_NODES = 4
# The backends that a flag goes with, for the flags that don't go with all.
_BACKENDS_OF_FLAG = {
    "region": ("google",),
    "machine_type": ("azure", "google"),
    "spot": ("azure", "google"),
    "key_file": ("azure", "google"),
    "storage_key_file": ("azure",),
    "service_account": ("google",),
    "gpu_type": ("google",),
    "containers": ("local",),
}
_STORAGE_FORMS = {"azure": "https://ACCOUNT.blob.core.windows.net/CONTAINER/FOLDER", "google": "gs://BUCKET/FOLDER"}


@dataclass
class PoolDraft:
    """A pool's spec, or a merge patch of one, with the Secrets that it names."""

    name: str
    spec: Body
    secrets: list[Body] = field(default_factory=list, repr=False)
    secret_suffix: str = ""

    def add_secret(self, purpose: str, values: Mapping[str, str], for_tasks: bool) -> str:
        name = f"{self.name}-{purpose}{self.secret_suffix}"
        labels = {names.SUBMITTED_LABEL: "true"} | ({names.TASK_ENV_LABEL: "true"} if for_tasks else {})
        self.secrets.append({"metadata": {"name": name, "labels": labels}, "stringData": dict(values)})
        return name


def new_pool(name: str, flags: Mapping[str, Any]) -> PoolDraft:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise click.UsageError(f"a pool's name takes up to 63 lower-case letters, digits and dashes, unlike {name!r}")
    chosen = [backend for backend in BACKENDS if flags[backend]]
    if len(chosen) != 1:
        raise click.UsageError("choose one of --azure, --google, --kubernetes and --local")
    [backend] = chosen
    spec: Body = {backend: {}}
    if backend in _CLOUD_DEFAULTS:
        _require_for_cloud(backend, flags)
        defaults = {"machine_type": _CLOUD_DEFAULTS[backend], "max_nodes": _CLOUD_MAX_NODES, "spot": True}
        flags = {**flags, **{flag: value for flag, value in defaults.items() if flags[flag] is None}}
    if backend == "azure":
        spec["azure"] = {"endpoint": f"https://{flags['azure'].lower().removeprefix('https://').rstrip('/')}"}
    elif backend == "google":
        spec["google"] = {"project": flags["google"], "region": flags["region"]}
    draft = changes(name, spec, flags)
    draft.spec = merged(spec, draft.spec)
    return draft


def _require_for_cloud(backend: str, flags: Mapping[str, Any]) -> None:
    if backend == "google" and not flags["region"]:
        raise click.UsageError("--google needs --region, such as europe-west4")
    if backend == "google" and re.search(r"\d-[a-z]$", flags["region"]):
        raise click.UsageError(f"{flags['region']} is a zone; give its region, {flags['region'][:-2]}")
    if not flags["storage"]:
        raise click.UsageError(f"tasks need a place for their data; add --storage {_STORAGE_FORMS[backend]}")


def changes(name: str, spec: Body, flags: Mapping[str, Any], secret_suffix: str = "") -> PoolDraft:
    """The merge patch that the flags make to `spec`. Raises if the result would not be valid."""
    backend = next(backend for backend in BACKENDS if backend in spec)
    for flag, backends in _BACKENDS_OF_FLAG.items():
        if flags.get(flag) is not None and backend not in backends:
            raise click.UsageError(f"--{flag.replace('_', '-')} is for {' and '.join(backends)} pools")
    draft = PoolDraft(name, {}, secret_suffix=secret_suffix)
    own = {
        "vmSize" if backend == "azure" else "machineType": flags["machine_type"],
        "serviceAccount": flags["service_account"],
        "gpuType": flags["gpu_type"],
        "containers": flags["containers"],
    }
    if flags["key_file"]:
        values = key_files.cloud_key(backend, flags["key_file"], spec)
        own["credentialsSecret"] = draft.add_secret("credentials", values, for_tasks=False)
    storage = _storage(backend, flags["storage"])
    if flags["storage_key_file"]:
        values = key_files.azure_storage_key(flags["storage_key_file"])
        storage["credentialsSecret"] = draft.add_secret("storage", values, for_tasks=True)
    node = {resource: flags[resource] for resource in ("cpu", "memory", "gpu")}
    # An empty value removes its field.
    own_fields = {name: None if value == "" else value for name, value in _stated(own).items()}
    parts = {backend: own_fields, "storage": storage, "node": _stated(node), "prices": _prices(flags["prices"])}
    draft.spec = {name: part for name, part in parts.items() if part} | _size(spec, flags)
    if flags["prices"] == "":
        draft.spec["prices"] = None
    machine_fields = own_fields.keys() & {"vmSize", "machineType", "gpuType"}
    if any(own_fields[name] != spec[backend].get(name) for name in machine_fields):
        _drop_what_the_old_machine_had(draft, spec)
    _require_valid(merged(spec, draft.spec))
    return draft


def _drop_what_the_old_machine_had(draft: PoolDraft, spec: Body) -> None:
    if "prices" in spec and "prices" not in draft.spec:
        advice = "give --prices for the new one, or --prices '' to look them up"
        raise click.UsageError(f"the pool's stated prices are those of its old machine; {advice}")
    if "node" in spec:
        draft.spec["node"] = (dict.fromkeys(spec["node"]) | draft.spec["node"]) if "node" in draft.spec else None


def _stated(fields: Mapping[str, Any]) -> Body:
    return {name: value for name, value in fields.items() if value is not None}


def _storage(backend: str, text: str | None) -> Body:
    if text is None:
        return {}
    if backend == "kubernetes":
        return {"persistentVolumeClaim": text}
    if backend == "local":
        return {"url": text if "://" in text else f"file://{os.path.abspath(os.path.expanduser(text))}"}
    # The text is not repeated, since the URL may end in a SAS token.
    if "?" in text or not text.startswith(_STORAGE_FORMS[backend].partition("//")[0]):
        raise click.UsageError(f"write --storage as {_STORAGE_FORMS[backend]}")
    return {"url": text.rstrip("/")}


def _prices(text: str | None) -> Body:
    if not text:
        return {}
    try:
        spot, dedicated = map(float, text.split(","))
    except ValueError:
        spot = dedicated = math.nan
    if not 0 <= spot <= dedicated < math.inf:
        raise click.UsageError(f"write --prices like 0.05,0.21, with the spot price first, unlike {text!r}")
    return {"spot": spot, "dedicated": dedicated}


def _size(spec: Body, flags: Mapping[str, Any]) -> Body:
    """A new spot pool may buy as many dedicated nodes as it may have nodes, but only for a job with a deadline."""
    fields = _stated({"maxNodes": flags["max_nodes"]})
    max_nodes = flags["max_nodes"] or spec.get("maxNodes")
    dedicated_limit = spec.get("spot", {}).get("maxDedicatedNodes")
    if flags["spot"] is False:
        return fields | {"capacity": "Dedicated", "spot": {"fallback": "Never", "maxDedicatedNodes": None}}
    if flags["spot"] and dedicated_limit is None:
        return fields | {"capacity": "Spot", "spot": {"fallback": "ForDeadlines", "maxDedicatedNodes": max_nodes}}
    if flags["max_nodes"] and dedicated_limit and (dedicated_limit == spec["maxNodes"] or dedicated_limit > max_nodes):
        return fields | {"spot": {"maxDedicatedNodes": max_nodes}}
    return fields


def merged(spec: Body, patch: Body) -> Body:
    """Applies a JSON merge patch."""
    result = dict(spec)
    for name, value in patch.items():
        result[name] = merged(spec.get(name, {}), value) if isinstance(value, dict) else value
    return _stated(result)


def _require_valid(spec: Body) -> None:
    try:
        checked = PoolSpec.model_validate(spec, by_name=False)
    except ValidationError as error:
        raise click.ClickException(explain(error)) from None
    if checked.azure and checked.storage and not (checked.storage.credentials_secret or checked.azure.identity):
        account = checked.storage.address.account
        command = f"az storage account keys list --account-name {account} --query '[0].value' -o tsv > storage.key"
        raise click.UsageError(f"nodes mount the storage with its key, so add --storage-key-file. To get it: {command}")
