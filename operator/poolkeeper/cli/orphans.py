"""`poolkeeper orphans`."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import click
from pydantic import ValidationError

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem
from poolkeeper.api.model import explain
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.pool_status import PoolStatus
from poolkeeper.api.units import Resources
from poolkeeper.backends.accounts import run_concurrently
from poolkeeper.backends.provider import CloudObject, Context, PoolName
from poolkeeper.backends.registry import PROVIDERS
from poolkeeper.cli.connecting import check_name, with_client
from poolkeeper.cli.manifests import Manifests, read_manifests
from poolkeeper.cli.text import plural, printable, table_lines
from poolkeeper.client import Client
from poolkeeper.client.session import Session
from poolkeeper.controller import restores
from poolkeeper.controller.orphans import Listing, list_accounts
from poolkeeper.controller.secrets import Secrets
from poolkeeper.jobs.pool import Pool
from poolkeeper.kube.installation import CRD, read_installation
from poolkeeper.kube.listing import list_objects


@dataclass
class _Orphan:
    """A cloud object whose pool or job no longer exists, with the account listing in which it was found."""

    listing: Listing
    cloud_object: CloudObject
    removed: bool = False

    def fields(self) -> dict[str, str | bool]:
        return {
            "namespace": self.cloud_object.namespace,
            "kind": self.cloud_object.what,
            "id": self.cloud_object.id,
            "backend": self.listing.pool.spec.backend,
            "account": str(self.listing.inventory.account),
            "ownerUid": self.cloud_object.owner_uid,
            "removed": self.removed,
        }


@dataclass
class _Search:
    """One search for orphans, with what it found and the errors that it met."""

    session: Session
    # None searches all namespaces.
    namespace: str | None
    accounts: int = 0
    orphans: list[_Orphan] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    async def run(self, context: Context, manifests: list[Manifests], remove: bool) -> None:
        pools = [_pool(self.session.namespace, name, spec) for file in manifests for name, spec in file.pools.items()]
        pools += await self._pools_in_cluster()
        async with list_accounts(pools, Secrets(self.session.cluster, 0).read, PROVIDERS, context) as found:
            self.accounts = len(found.listings)
            for pool, _, cause in found.unlisted:
                self.errors.append(f"can't list the account of pool {pool.namespace}/{pool.name}: {cause.message}")
            # A user who may not list the owners gets an error here, before anything is taken for an orphan.
            owners, pool_names = await self._owners()
            scope = [self.namespace] if self.namespace else []
            for listing in found.listings.values():
                self.orphans += [
                    _Orphan(listing, cloud_object) for cloud_object in listing.orphans(owners, pool_names, scope)
                ]
            if remove:
                await run_concurrently(map(self._remove, self.orphans))

    async def _pools_in_cluster(self) -> list[Pool]:
        pools = []
        async for body in list_objects(self.session.connection, names.POOL_KIND, self.namespace):
            namespace = body["metadata"]["namespace"]
            name = body["metadata"]["name"]
            try:
                pools.append(_pool(namespace, name, PoolSpec.model_validate(body["spec"])))
            except ValidationError as error:
                self.errors.append(f"can't read pool {namespace}/{name}: {explain(error)}")
        return pools

    async def _owners(self) -> tuple[set[str], list[PoolName]]:
        """The uids of all pools and jobs, and the pools' names.

        The original uids count too, since cloud objects keep those after a restore.
        """
        uids = set()
        pools = []
        async for body in list_objects(self.session.connection, names.POOL_KIND, self.namespace):
            meta = body["metadata"]
            for uid in (meta["uid"], restores.original_pool_uid(body["spec"], body.get("status", {}), meta["uid"])):
                uids.add(uid)
                pools.append(PoolName(meta["namespace"], meta["name"], uid))
        async for body in list_objects(self.session.connection, names.JOB_KIND, self.namespace):
            uid = body["metadata"]["uid"]
            uids |= {uid, restores.original_job_uid(body.get("status", {}), uid)}
        return uids, pools

    async def _remove(self, orphan: _Orphan) -> None:
        try:
            await orphan.listing.inventory.remove(orphan.cloud_object)
            orphan.removed = True
        except Problem as problem:
            self.errors.append(f"can't remove {orphan.cloud_object.what} {orphan.cloud_object.id}: {problem}")


def _pool(namespace: str, name: str, spec: PoolSpec) -> Pool:
    """A pool that serves only to name a cloud account, and so needs no uid."""
    return Pool(namespace, name, "", spec, Resources(), PoolStatus(), PROVIDERS[spec.backend].traits(spec))


async def _installation(session: Session, stated: str | None) -> str:
    """The installation's id, from the cluster if the user may read it there.

    With a wrong id, all the objects of that other installation would look like orphans.
    """
    from_cluster = await read_installation(session.connection)
    if from_cluster and stated not in (None, from_cluster):
        raise click.ClickException(f"this cluster's installation is {from_cluster}, not {stated}; check the kubeconfig")
    if installation := from_cluster or stated:
        return installation
    raise click.ClickException(f"you may not read the CRD {CRD}; ask an admin for its uid, and give --installation")


@click.command()
@click.option("-A", "--all-namespaces", is_flag=True, help="Take pools, and look for orphans, in every namespace.")
@click.option(
    "-f",
    "--filename",
    "files",
    multiple=True,
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="Also search the accounts of the pools in this manifest. Their Secrets are read from the namespace.",
)
@click.option("--remove", is_flag=True, help="Delete them, with whatever runs there.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@click.option(
    "--installation",
    envvar="POOLKEEPER_INSTALLATION",
    callback=check_name,
    help="The uid of the ElasticPool CRD, if you may not read it.",
)
@with_client
async def orphans(
    client: Client, all_namespaces: bool, files: tuple[Path, ...], remove: bool, as_json: bool, installation: str | None
) -> int:
    """List the cloud objects whose ElasticPool or ArrayJob no longer exists.

    It searches the accounts that pools name, for what this installation made. Exit 1 if part of that failed.
    """
    manifests = [read_manifests([file]) for file in files]
    context = Context(client.access.cloud_settings(), installation=await _installation(client.access, installation))
    search = _Search(client.access, None if all_namespaces else client.namespace)
    try:
        await search.run(context, manifests, remove)
    finally:
        await context.accounts.close()
    if not search.accounts and not search.errors:
        search.errors.append("no pool names a cloud account to search; try -A, or give a pool's manifest with -f")
    if as_json:
        click.echo(json.dumps([orphan.fields() for orphan in search.orphans], indent=2))
    else:
        _print_table(search, remove)
    for error in search.errors:
        click.echo(f"Error: {printable(error)}", err=True)
    return 1 if search.errors else 0


def _print_table(search: _Search, remove: bool) -> None:
    if not search.orphans:
        if search.accounts:
            click.echo(f"No orphans in {search.accounts} {plural('account', search.accounts)}")
        return
    columns = ["namespace", "kind", "id", "account"]
    rows = [[printable(str(orphan.fields()[column])) for column in columns] for orphan in search.orphans]
    for line in table_lines([column.upper() for column in columns], rows):
        click.echo(line)
    removed = sum(orphan.removed for orphan in search.orphans)
    click.echo(f"Removed {removed} of {len(search.orphans)}" if remove else "Remove them with --remove")
