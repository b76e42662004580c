"""`poolkeeper cp`."""

from typing import TYPE_CHECKING

import click

from poolkeeper.cli.connecting import with_client

if TYPE_CHECKING:
    from poolkeeper.client import Client


@click.command()
@click.argument("source")
@click.argument("target")
@with_client
async def cp(client: "Client", source: str, target: str) -> int:
    """Copy a file, or a folder's contents, to or from POOL:path on a pool's storage.

    \b
      poolkeeper cp reads mypool:inputs     reads/a.fq becomes inputs/a.fq
      poolkeeper cp ref.fa mypool:inputs/   into a folder, which need not exist
      poolkeeper cp mypool: .               all but the storage's .poolkeeper folder
      poolkeeper cp ./12:30.log mypool:     ./ marks a local name with a colon

    A file is skipped only if the target has the same bytes. To tell, files on disks are read on every run. An object in
    a bucket is not read again while its ETag stays as noted in ~/.cache/poolkeeper.

    Executable files stay executable. A file that a task wrote to a bucket has no mode, and arrives executable if it
    starts with #! or is a Linux program.

    A file appears only when it is whole. After Ctrl-C, run the command again: a download goes on in mid-file, and an
    upload to a cloud starts its unfinished files again.

    Links are followed, but never out of the storage or the target. Empty folders are left out, and nothing is
    deleted: a download names the files that it brought earlier and that are no longer on the storage. Exit 1 if any
    file failed.
    """
    from poolkeeper.cli.copy_progress import copy_with_progress

    return await copy_with_progress(client, source, target)
