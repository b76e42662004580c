"""Picks the store for an address."""

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

from poolkeeper.api.storage import StorageAddress
from poolkeeper.storage.folder import FolderStore
from poolkeeper.storage.store import Store

if TYPE_CHECKING:
    from poolkeeper.settings import Settings

_CLOUD_MODULES = {"https": "poolkeeper.storage.azure", "gs": "poolkeeper.storage.google"}


@contextlib.asynccontextmanager
async def open_store(
    address: StorageAddress, secret: dict[str, str] | None, settings: "Settings"
) -> AsyncIterator[Store]:
    """Opens the store at `address`.

    With no `secret`, the store acts as this process's own identity, so check the identity grant first. A `file` address
    is a folder of this machine, so check first that local pools are allowed.
    """
    if address.scheme == "file":
        yield FolderStore(Path(address.folder))
        return
    # The libraries take a while to import, which other pools shouldn't wait for.
    cloud = await asyncio.to_thread(importlib.import_module, _CLOUD_MODULES[address.scheme])
    async with cloud.connect(address, secret, settings) as store:
        yield store
