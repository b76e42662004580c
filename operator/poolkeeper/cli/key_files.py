"""Reads the keys that `poolkeeper pool` puts into Secrets. No message quotes any part of a key."""

import json
import re
from pathlib import Path

import click

from poolkeeper.controller.cluster import Body

_MOST_CHARACTERS = 64 * 2**10
_BASE64 = re.compile(r"([A-Za-z0-9+/]{4}){8,}([A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)?")
# The names in the output of `az ad sp create-for-rbac`, by the names in the Secret.
_PRINCIPAL_FIELDS = {"tenantId": "tenant", "clientId": "appId", "clientSecret": "password"}


def _read(path: Path) -> str:
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            text: str = file.read(_MOST_CHARACTERS)
    except OSError as error:
        raise click.ClickException(f"can't read a key file: {error.strerror}; give its path, or - for stdin") from None
    except UnicodeDecodeError:
        raise click.ClickException(f"{path} is not UTF-8 text; save it so") from None
    # Without `-o tsv`, az prints a key in quotes.
    return text.strip().strip('"')


def cloud_key(backend: str, path: Path, spec: Body) -> dict[str, str]:
    text = _read(path)
    if backend == "google":
        from poolkeeper.google_key import key_credentials

        try:
            key_credentials(text)
        except ValueError as error:
            raise click.ClickException(f"{path}: {error}") from None
        return {"key.json": text}
    if _BASE64.fullmatch(text):
        account = spec["azure"]["endpoint"].removeprefix("https://").partition(".")[0]
        return {"accountName": account, "accountKey": text}
    try:
        principal = json.loads(text)
        return {name: str(principal.get(name) or principal[other]) for name, other in _PRINCIPAL_FIELDS.items()}
    except (ValueError, KeyError, AttributeError):
        what = "neither the Batch account's key alone, nor the output of az ad sp create-for-rbac"
        raise click.ClickException(f"{path} holds {what}") from None


def azure_storage_key(path: Path) -> dict[str, str]:
    text = _read(path)
    if _BASE64.fullmatch(text):
        return {"accountKey": text}
    if re.fullmatch(r"\??(\w+=[^&\s]*&)*sig=\S+", text):
        return {"sasToken": text.removeprefix("?")}
    raise click.ClickException(f"{path} holds neither a storage account's key alone, nor a SAS token")
