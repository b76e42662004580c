"""Lets each kind of backend remove, every so often, what no pool's loop is left to remove."""

import asyncio
import logging

from poolkeeper.api.conditions import Problem
from poolkeeper.backends.provider import Context
from poolkeeper.backends.registry import Providers
from poolkeeper.controller.orphan_sweep import KnownObjects

log = logging.getLogger(__name__)

_EVERY = 60.0
_LEAST_REST = 2.0


async def tidy_forever(known: KnownObjects, providers: Providers, context: Context) -> None:
    while True:
        await asyncio.sleep(max(_EVERY / context.settings.cloud_speedup, _LEAST_REST))
        for name, kind in providers.items():
            try:
                await kind.tidy(known.owned_uids, context)
            except Problem as problem:
                log.warning("can't tidy up after %s pools: %s", name, problem)
