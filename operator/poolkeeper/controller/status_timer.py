"""Decides when a status is written. Changes that come close together share one write."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from poolkeeper.api.conditions import Problem
from poolkeeper.controller.cluster import Gone, Ref

log = logging.getLogger(__name__)

# A new phase or condition is written after this long, so that the changes that come with it are in the same write.
_URGENT_DELAY = 0.02
_RETRY_AFTER = 1.0


@dataclass
class WriteLimits:
    """The limits on background writes of statuses, which all pools and jobs share."""

    # An object's counts and figures are written at most this often.
    progress_spacing: float = 1.0
    # Whether records of tries, and usage, are stored. A simulation has no use for them, and packing them takes time.
    keeps_records: bool = True
    # Only a few background writes go at once, which leaves connections free for writes that a task is waiting on.
    semaphore: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(8))


class StatusTimer:
    """Schedules the background writes of one object's status, and retries those that fail."""

    __slots__ = ("_due", "_limits", "_ref", "_save", "_stopped", "_urgent", "_writing", "unsaved", "written_at")

    def __init__(self, ref: Ref, save: Callable[[], Awaitable[None]], limits: WriteLimits) -> None:
        self._ref = ref
        self._save = save
        self._limits = limits
        self._due: asyncio.TimerHandle | None = None
        self._writing: asyncio.Task[None] | None = None
        self.written_at = -math.inf
        self.unsaved = False
        self._urgent = False
        self._stopped = False

    def record_change(self, urgent: bool = False) -> None:
        sooner = urgent and not self._urgent
        self.unsaved = True
        self._urgent = self._urgent or urgent
        if self._writing is None and (self._due is None or sooner):
            self._schedule(0)

    def record_saving(self) -> None:
        self.unsaved = False
        self._urgent = False

    def stop(self) -> None:
        self._stopped = True
        if self._due:
            self._due.cancel()

    def _schedule(self, at_least: float) -> None:
        if self._due:
            self._due.cancel()
        if not self._stopped:
            loop = asyncio.get_running_loop()
            wait = 0 if self._urgent else self.written_at + self._limits.progress_spacing - loop.time()
            self._due = loop.call_later(max(wait, at_least, _URGENT_DELAY), self._start_writing)

    def _start_writing(self) -> None:
        self._due = None
        if self.unsaved:
            self._writing = asyncio.create_task(self._write())

    async def _write(self) -> None:
        pause = 0.0
        try:
            async with self._limits.semaphore:
                if not self._stopped:
                    await self._save()
        except Gone:
            pass
        except Problem as problem:
            log.warning("status not written: %s", problem, extra={"object": str(self._ref)})
            pause = _RETRY_AFTER
        except Exception:
            log.exception("status not written", extra={"object": str(self._ref)})
            pause = _RETRY_AFTER
        finally:
            self._writing = None
        if self.unsaved:
            self._schedule(pause)
