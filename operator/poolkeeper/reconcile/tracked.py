"""What pools and jobs have in common: a finalizer, conditions, and a status that is written seldom."""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, Condition, ConditionType, Problem, Reason, timestamp
from poolkeeper.reconcile.cluster import Body, Cluster, Gone, Ref

log = logging.getLogger(__name__)

# Progress is written at most this often. A change of phase or condition waits only for a moment's company.
_PROGRESS_SPACING = 1.0
_NEWS_DELAY = 0.02
_RETRY_AFTER = 1.0
_BACKGROUND_WRITES = 8
_MESSAGE_LIMIT = 2048


@dataclass
class Writers:
    """Background writes take turns, which leaves connections for those that a task is waiting on."""

    cluster: Cluster
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_BACKGROUND_WRITES))


class Tracked(ABC):
    def __init__(self, kind: str, body: Body, writers: Writers) -> None:
        meta = body["metadata"]
        self.ref = Ref(kind, meta["namespace"], meta["name"], meta["uid"])
        self.cluster, self._turns = writers.cluster, writers.turns
        self.generation = 0
        self.deleting = self.abandoned = self.gone = False
        self.finalizers: list[str] = meta.get("finalizers", [])
        self.stored: Body = body.get("status") or {}
        self.conditions = {item["type"]: Condition.model_validate(item) for item in self.stored.get("conditions", [])}
        self._lock: asyncio.Lock = asyncio.Lock()
        self._due: asyncio.TimerHandle | None = None
        self._writing: asyncio.Task[None] | None = None
        self._written_at = float("-inf")
        self._stale = self._news = False

    def update(self, body: Body) -> bool:
        """Take in the object as the cluster has it. False if only our own writes changed it."""
        meta = body["metadata"]
        if meta["generation"] < self.generation:
            return False
        abandoned = meta.get("annotations", {}).get(names.ABANDON_ANNOTATION) == "true"
        state = (meta["generation"], "deletionTimestamp" in meta, abandoned)
        if state == (self.generation, self.deleting, self.abandoned):
            return False
        edited = meta["generation"] != self.generation
        self.generation, self.deleting, self.abandoned = state
        if self.deleting:
            self.finalizers = meta.get("finalizers", [])
        if edited:
            self._edit(body)
        return True

    @abstractmethod
    def _edit(self, body: Body) -> None: ...

    @abstractmethod
    async def _render(self) -> Body: ...

    @property
    def claimed(self) -> bool:
        return names.FINALIZER in self.finalizers

    async def claim(self) -> None:
        if not self.claimed:
            try:
                await self._set_finalizer(True)
            except Gone:
                self.forget()
                raise

    async def let_go(self) -> None:
        with contextlib.suppress(Gone):
            await self._set_finalizer(False)
        self.forget()

    async def _set_finalizer(self, present: bool) -> None:
        async with self._lock:
            if self.claimed != present:
                self.finalizers = await self.cluster.set_finalizer(self.ref, self.finalizers, present)

    def forget(self) -> None:
        self.gone = True
        if self._due:
            self._due.cancel()

    def set_condition(self, kind: ConditionType, holds: bool, cause: Cause, *, warn: bool | None = None) -> None:
        """A change is also an Event: a warning if `warn`, a normal one if it is False, and none if it is None."""
        status, message = "True" if holds else "False", cause.message[:_MESSAGE_LIMIT]
        old = self.conditions.get(kind)
        same_status = old is not None and old.status == status
        same_reason = old is not None and same_status and old.reason == cause.reason
        if old and same_reason and old.message == message and old.observed_generation == self.generation:
            return
        self.conditions[kind] = Condition(
            type=kind,
            status="True" if holds else "False",
            reason=cause.reason,
            message=message,
            last_transition_time=old.last_transition_time if old and same_status else timestamp(time.time()),
            observed_generation=self.generation,
        )
        if warn is not None and not same_reason:
            self.event(cause, warn)
        self.save_soon(news=not same_reason)

    def set_trouble(self, kind: ConditionType, cause: Cause | None) -> None:
        """A condition that appears with the trouble, and turns False when it has passed."""
        if cause:
            self.set_condition(kind, True, cause, warn=True)
        elif kind in self.conditions:
            self.set_condition(kind, False, Cause(Reason.RESOLVED, ""))

    def holds(self, kind: ConditionType) -> bool:
        return kind in self.conditions and self.conditions[kind].status == "True"

    def event(self, cause: Cause, warning: bool) -> None:
        level = logging.WARNING if warning else logging.INFO
        log.log(level, "%s: %s", *cause, extra={"object": str(self.ref)})
        self.cluster.event(self.ref, cause, warning)

    async def save(self) -> None:
        """Returns once the status, as it is now, is in the cluster."""
        async with self._lock:
            self._stale = self._news = False
            try:
                status = await self._render()
                if status != self.stored:
                    await self.cluster.write_status(self.ref, status)
                    self.stored, self._written_at = status, time.monotonic()
            except BaseException:
                # It may have landed all the same, so the next write mustn't be skipped as a repeat.
                self.stored, self._stale = self.stored | {"unsure": True}, True
                raise

    def save_soon(self, news: bool = False) -> None:
        sooner = news and not self._news
        self._stale, self._news = True, self._news or news
        if self._writing is None and (self._due is None or sooner):
            self._schedule(0)

    def _schedule(self, at_least: float) -> None:
        if self._due:
            self._due.cancel()
        if not self.gone:
            wait = 0 if self._news else self._written_at + _PROGRESS_SPACING - time.monotonic()
            self._due = asyncio.get_running_loop().call_later(max(wait, at_least, _NEWS_DELAY), self._start_writing)

    def _start_writing(self) -> None:
        self._due, self._writing = None, asyncio.create_task(self._write())

    async def _write(self) -> None:
        pause = 0.0
        try:
            async with self._turns:
                if not self.gone:
                    await self.save()
        except Gone:
            self.forget()
        except Problem as problem:
            log.warning("status not written: %s", problem, extra={"object": str(self.ref)})
            pause = _RETRY_AFTER
        finally:
            self._writing = None
        if self._stale:
            self._schedule(pause)

    async def flush(self) -> None:
        if self._stale and not self.gone:
            with contextlib.suppress(Problem):
                await self.save()
        self.forget()
