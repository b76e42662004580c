"""Creates, changes and deletes pools, with the Secrets that hold their keys."""

import asyncio
import contextlib
import secrets
from collections.abc import Mapping
from typing import Any

import click

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import CONFLICT, ApiError, read_if_there
from poolkeeper.cli import pool_spec
from poolkeeper.cli.pool_spec import PoolDraft
from poolkeeper.cli.yaml_text import as_yaml
from poolkeeper.client import Client
from poolkeeper.controller.cluster import Body
from poolkeeper.kube.cluster import collection_path

_MERGE = "application/merge-patch+json"
_STRICT = {"fieldValidation": "Strict"}
_DRY_RUN = _STRICT | {"dryRun": "All"}
_SECONDS_TO_GO = 20.0


def _manifest(draft: PoolDraft, namespace: str | None = None) -> Body:
    metadata = {"name": draft.name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": names.API_VERSION, "kind": names.POOL_KIND, "metadata": metadata, "spec": draft.spec}


def print_dry_run(draft: PoolDraft, namespace: str | None) -> None:
    click.echo(as_yaml([_manifest(draft, namespace)]), nl=False)
    for secret in draft.secrets:
        keys = ", ".join(secret["stringData"])
        click.echo(f"Secret {secret['metadata']['name']} would be made too, with {keys}. It is not printed", err=True)


async def create(client: Client, draft: PoolDraft) -> None:
    """The Secrets come first, since the operator reads them at once. A dry run shows that the pool will be taken."""
    request = client.access.connection.request
    path = collection_path(names.POOL_KIND, client.namespace)
    try:
        await request("POST", path, _manifest(draft), query=_DRY_RUN)
    except ApiError as error:
        if error.status != CONFLICT:
            raise
        raise Problem(Reason.INVALID_SPEC, f"pool {draft.name} exists already; see poolkeeper pool set") from None
    await _put_secrets(client, draft)
    created = await request("POST", path, _manifest(draft), query=_STRICT)
    await _give_secrets_to(client, draft, created)
    click.echo(f"Created pool {draft.name}. To try it with one small task: poolkeeper pool check {draft.name}")
    if "google" in draft.spec and "serviceAccount" not in draft.spec["google"]:
        cause = "VMs run as Compute Engine's default account, which often may edit the whole project"
        click.echo(f"Notice: {cause}; see poolkeeper pool set {draft.name} --service-account", err=True)


async def change(client: Client, name: str, flags: Mapping[str, Any]) -> None:
    if all(value is None for value in flags.values()):
        raise click.UsageError("say what to change, such as --max-nodes 8")
    pool = await client.access.read(names.POOL_KIND, name)
    meta = pool["metadata"]
    # A new key gets a new Secret, so that the operator takes it up at once, as it does any edit.
    draft = pool_spec.changes(meta["name"], pool["spec"], flags, secret_suffix=f"-{secrets.token_hex(3)}")
    request = client.access.connection.request
    path = f"{collection_path(names.POOL_KIND, client.namespace)}/{meta['name']}"
    patch = {"metadata": {"uid": meta["uid"]}, "spec": draft.spec}
    await request("PATCH", path, patch, query=_DRY_RUN, content_type=_MERGE)
    await _put_secrets(client, draft)
    changed = await request("PATCH", path, patch, query=_STRICT, content_type=_MERGE)
    await _give_secrets_to(client, draft, pool)
    for old_name in _secret_names(pool) - _secret_names(changed):
        await _delete_if_owned(client, old_name, meta["uid"])
    click.echo(f"Pool {meta['name']} is changed")
    if flags["storage"] and changed["spec"].get("storage") != pool["spec"].get("storage"):
        click.echo("Notice: an unfinished job that has results on the old storage now waits", err=True)


def _secret_path(client: Client, name: str = "") -> str:
    return f"/api/v1/namespaces/{client.namespace}/secrets/{name}".rstrip("/")


def _secret_names(pool: Body) -> set[str]:
    parts = (pool["spec"].get(part, {}) for part in ("azure", "google", "storage"))
    return {part["credentialsSecret"] for part in parts if "credentialsSecret" in part}


async def _delete_if_owned(client: Client, secret_name: str, pool_uid: str) -> None:
    path = _secret_path(client, secret_name)
    secret = await read_if_there(client.access.connection, path)
    if secret and [owner["uid"] for owner in secret["metadata"].get("ownerReferences", ())] == [pool_uid]:
        await client.access.connection.request("DELETE", path)


async def _put_secrets(client: Client, draft: PoolDraft) -> None:
    """Replaces a Secret that this command made earlier, and no other."""
    connection = client.access.connection
    names_in_use = set()
    for secret in draft.secrets:
        name = secret["metadata"]["name"]
        if existing := await read_if_there(connection, _secret_path(client, name)):
            if names.SUBMITTED_LABEL not in existing["metadata"].get("labels", {}):
                raise Problem(Reason.INVALID_SPEC, f"Secret {name} is someone else's; give the pool another name")
            names_in_use.add(name)
    for secret in draft.secrets:
        name = secret["metadata"]["name"]
        if name in names_in_use:
            await connection.request("PUT", _secret_path(client, name), secret)
        else:
            await connection.request("POST", _secret_path(client), secret)


async def _give_secrets_to(client: Client, draft: PoolDraft, pool: Body) -> None:
    """Kubernetes deletes the keys once the pool has gone, by when the operator no longer needs them."""
    owner = {
        "apiVersion": names.API_VERSION,
        "kind": names.POOL_KIND,
        "name": draft.name,
        "uid": pool["metadata"]["uid"],
    }
    for secret in draft.secrets:
        path = _secret_path(client, secret["metadata"]["name"])
        patch = {"metadata": {"ownerReferences": [owner]}}
        await client.access.connection.request("PATCH", path, patch, content_type=_MERGE)


async def delete(client: Client, name: str) -> None:
    meta = (await client.access.read(names.POOL_KIND, name))["metadata"]
    name = meta["name"]
    path = f"{collection_path(names.POOL_KIND, client.namespace)}/{name}"
    await client.access.connection.request("DELETE", path, {"preconditions": {"uid": meta["uid"]}})
    click.echo(f"Deleting pool {name}, once its running jobs have ended. Ctrl-C doesn't undo that", err=True)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS_TO_GO):
            while await client.access.cluster.read(names.POOL_KIND, client.namespace, name):
                await asyncio.sleep(0.2)
        click.echo(f"Deleted pool {name}")
        return
    click.echo(f"Pool {name} has not gone yet; see poolkeeper list --pools")
