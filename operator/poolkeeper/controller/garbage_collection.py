"""Lets each provider remove, at intervals, what jobs have left behind and no pool's loop will remove."""

import asyncio
import logging

from poolkeeper.api.conditions import Problem
from poolkeeper.backends.provider import Context
from poolkeeper.backends.registry import Providers
from poolkeeper.controller.orphan_sweep import KnownObjects

log = logging.getLogger(__name__)

_INTERVAL = 60.0
_MIN_INTERVAL = 2.0


async def collect_garbage_forever(known: KnownObjects, providers: Providers, context: Context) -> None:
    while True:
        await asyncio.sleep(max(_INTERVAL / context.settings.cloud_speedup, _MIN_INTERVAL))
        for name, provider in providers.items():
            try:
                await provider.collect_garbage(known.owned_uids, context)
            except Problem as problem:
                log.warning("can't tidy up after %s pools: %s", name, problem)
            except Exception:
                log.exception("can't tidy up after %s pools", name)
