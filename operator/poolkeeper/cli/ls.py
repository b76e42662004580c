"""`poolkeeper ls`."""

from typing import TYPE_CHECKING

import click

from poolkeeper.cli.connecting import with_client

if TYPE_CHECKING:
    from poolkeeper.client import Client


@click.command()
@click.argument("place", metavar="POOL:path")
@click.option("-l", "--long", "is_long", is_flag=True, help="Show each file's bytes, and when it last changed, in UTC.")
@click.option("-R", "-r", "--recursive", is_flag=True, help="List the files at any depth.")
@with_client
async def ls(client: "Client", place: str, is_long: bool, recursive: bool) -> int:
    """List a folder or a file of a pool's storage. A folder's name ends in a slash.

    \b
      poolkeeper ls mypool:             the top, without the storage's .poolkeeper folder
      poolkeeper ls -lR mypool:results

    Patterns such as *.txt are not expanded. Exit 1 if the path doesn't exist, or if anything in it can't be listed.
    """
    from poolkeeper.cli.storage_listing import print_listing

    return await print_listing(client, place, is_long, recursive)
