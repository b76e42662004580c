"""Turns the flags for a task's variables and volumes into fields of a spec."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import click


def pairs(flag: str, texts: Sequence[str]) -> dict[str, str]:
    found = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (name and equals) or name in found:
            raise click.UsageError(f"{flag} takes NAME=VALUE, and each name once; correct {text!r}")
        found[name] = value
    return found


def variables(flags: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The job's `env`, from --env and --env-from-secret."""
    env: dict[str, dict[str, Any]] = {name: {"value": value} for name, value in pairs("--env", flags["env"]).items()}
    for text in flags["env_from_secret"]:
        name, _, source = text.partition("=")
        secret, colon, key = source.partition(":")
        # The text is not repeated, since a user may have typed the secret value in it.
        if not (name and secret) or (colon and not key):
            raise click.UsageError("--env-from-secret takes NAME=SECRET:KEY, or NAME=SECRET if the key is NAME too")
        if name in env:
            raise click.UsageError(f"the variable {name} is given twice")
        env[name] = {"valueFrom": {"secretKeyRef": {"name": secret, "key": key or name}}}
    return [{"name": name, **source} for name, source in env.items()]


def volumes(texts: Sequence[str]) -> list[dict[str, Any]]:
    by_path: dict[str, dict[str, Any]] = {}
    for volume in map(_volume, texts):
        path = posixpath.normpath(volume["mountPath"])
        if by_path.setdefault(path, volume) != volume:
            raise click.UsageError(f"two volumes have the path {path}")
    return list(by_path.values())


def _volume(text: str) -> dict[str, Any]:
    """Reads SOURCE:/PATH, with :ro or :rw at the end if it has one, as in Docker's --volume."""
    source, _, mount_path = text.removesuffix(":ro").removesuffix(":rw").rpartition(":")
    fields: dict[str, Any] = {"mountPath": mount_path}
    if text.endswith(":ro"):
        fields["readOnly"] = True
    if source and mount_path.startswith("/") and not mount_path.startswith("//"):
        if source.startswith("gs://"):
            return fields | {"gcs": source}
        if source.startswith("nfs://"):
            server, _, path = source.removeprefix("nfs://").partition("/")
            return fields | {"nfs": {"server": server.removesuffix(":"), "path": f"/{path}"}}
        if source.startswith(("/", ".")):
            return fields | {"hostPath": os.path.abspath(source)}
        if "/" not in source:
            return fields | {"poolMount": source}
    sources = "gs://BUCKET/DIR, nfs://SERVER/DIR, the name of one of an Azure pool's mounts, or ./DIR on a local pool"
    advice = "To get files of this machine to a cloud, use --files or poolkeeper cp"
    raise click.UsageError(f"--volume takes SOURCE:/PATH, unlike {text!r}. SOURCE is {sources}. {advice}")
