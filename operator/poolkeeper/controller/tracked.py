"""What pools and jobs have in common: a version, a finalizer, and a status with conditions."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pydantic import ValidationError

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, Condition, ConditionType, Problem, Reason, timestamp
from poolkeeper.clock import Clock
from poolkeeper.controller import restores
from poolkeeper.controller.cluster import Body, Cluster, Conflict, Gone, Ref, version_of
from poolkeeper.controller.status_timer import StatusTimer, WriteLimits

_MESSAGE_LIMIT = 2048
_MAX_WRITE_ATTEMPTS = 5
_OUR_CONDITIONS = frozenset(ConditionType)
# A clean-up that takes this long counts as hung, even if no call fails.
_CLEANUP_TIMEOUT = 600.0


@dataclass(frozen=True)
class TrackingContext:
    """What every tracked object is given: the cluster, the clock, and callbacks to the manager."""

    cluster: Cluster
    clock: Clock
    limits: WriteLimits
    # Called when an object was edited or deleted, or lost its finalizer.
    changed: Callable[["Tracked"], None]
    # Called when someone else wrote a status that takes precedence over ours, as a restore from backup does.
    superseded: Callable[["Tracked", Body], None]


class Tracked(ABC):
    """The operator's copy of one pool or job. It follows the watch, and makes every write to the object."""

    def __init__(self, kind: str, body: Body, tracking: TrackingContext) -> None:
        meta = body["metadata"]
        self.ref = Ref(kind, meta["namespace"], meta["name"], meta["uid"])
        self.cluster = tracking.cluster
        self.clock = tracking.clock
        self._tracking = tracking
        self.version = version_of(meta)
        self.generation = 0
        self.deleting = False
        self.abandoned = False
        self.gone_at: float | None = None
        self._cleanup_began: float | None = None
        self._finalizers: list[str] = meta.get("finalizers", [])
        # True if something outside the cluster may exist for the object, even if someone has removed the finalizer.
        self.needs_cleanup = self.has_finalizer
        self.stored: Body = body.get("status") or {}
        self.conditions = _readable_conditions(self.stored)
        # Nothing is done for the object until this time, since a restore may be about to write its status.
        self.status_due = 0.0
        if restores.lacks_its_status(body):
            self.status_due = self.clock.steady() + restores.STATUS_WAIT
        self._lock = asyncio.Lock()
        self._seen_while_writing: Body | None = None
        self._timer = StatusTimer(self.ref, self.save, tracking.limits)
        self.read_spec(body)

    @abstractmethod
    def _edit(self, body: Body) -> None: ...

    @abstractmethod
    async def _render(self) -> Body: ...

    @abstractmethod
    def _is_superseded_by(self, status: Body) -> bool: ...

    @property
    def gone(self) -> bool:
        return self.gone_at is not None

    @property
    def leaving(self) -> bool:
        return self.deleting or self.gone_at is not None

    def record_cleanup_began(self) -> None:
        if self._cleanup_began is None:
            self._cleanup_began = self.clock.steady()

    @property
    def is_overdue(self) -> bool:
        """Whether the clean-up has timed out for an object that is abandoned, or has vanished and so can't be."""
        began = self._cleanup_began if self.abandoned else None
        if began is None:
            began = self.gone_at
        return began is not None and self.clock.steady() - began > _CLEANUP_TIMEOUT

    @property
    def given_up(self) -> bool:
        """Whether what the object still has outside the cluster can't be cleaned up, and is to be left there."""
        return self.is_overdue or (self.abandoned and self.leaving and self.holds(ConditionType.CLEANUP_BLOCKED))

    @property
    def has_finalizer(self) -> bool:
        return names.FINALIZER in self._finalizers

    def update(self, body: Body) -> None:
        """Take in the object as a watch or a list shows it."""
        if self.gone or version_of(body["metadata"]) <= self.version:
            return
        if self.read_spec(body):
            self._tracking.changed(self)
        if self._lock.locked():
            # This may be the watch event for our own write. The write's response will tell.
            self._seen_while_writing = body
        else:
            self._take_state(body)

    def read_spec(self, body: Body) -> bool:
        """Take in the spec, the deletion timestamp and the abandon annotation. Returns True if any has changed."""
        meta = body["metadata"]
        if meta["generation"] < self.generation:
            return False
        abandoned = meta.get("annotations", {}).get(names.ABANDON_ANNOTATION) == "true"
        deleting = self.deleting or "deletionTimestamp" in meta
        edited = meta["generation"] != self.generation
        is_new = edited or (deleting, abandoned) != (self.deleting, self.abandoned)
        self.generation = meta["generation"]
        self.deleting = deleting
        self.abandoned = abandoned
        if edited:
            self._edit(body)
        return is_new

    def _take_state(self, body: Body) -> None:
        """Take in the finalizers and the status after someone else has written the object."""
        meta = body["metadata"]
        status = body.get("status") or {}
        self.version = version_of(meta)
        self._finalizers = meta.get("finalizers", [])
        if status != self.stored:
            if self._is_superseded_by(status):
                self._tracking.superseded(self, body)
                return
            stored = _readable_conditions(status)
            theirs = {kind: condition for kind, condition in stored.items() if kind not in _OUR_CONDITIONS}
            ours = {kind: condition for kind, condition in self.conditions.items() if kind in _OUR_CONDITIONS}
            self.conditions = ours | theirs
            self.stored = status
            self.save_soon()
        if self.needs_cleanup and not self.has_finalizer:
            self._tracking.changed(self)

    async def _write(self, write: Callable[[], Awaitable[None]]) -> None:
        """Make one write at a time. After a conflict, the write is made again on the object's current state."""
        async with self._lock:
            try:
                for attempts_left in reversed(range(_MAX_WRITE_ATTEMPTS)):
                    if self.gone:
                        raise Gone(self.ref)
                    try:
                        return await write()
                    except Conflict as conflict:
                        if self.read_spec(conflict.current):
                            self._tracking.changed(self)
                        self._take_state(conflict.current)
                        if not attempts_left:
                            raise
            except Gone:
                self.vanish()
                raise
            finally:
                seen = self._seen_while_writing
                self._seen_while_writing = None
                if seen and not self.gone and version_of(seen["metadata"]) > self.version:
                    self._take_state(seen)

    async def add_finalizer(self) -> None:
        """Add the finalizer if it is missing. Call this before anything is made outside the cluster."""

        async def write() -> None:
            if self.deleting and not self.has_finalizer:
                # Kubernetes takes no new finalizer once deletion has begun.
                raise Problem(Reason.DELETING, f"{self.ref} is being deleted")
            if not self.has_finalizer:
                await self._write_finalizers([*self._finalizers, names.FINALIZER])

        if self.gone or not self.has_finalizer:
            await self._write(write)
        self.needs_cleanup = True

    async def remove_finalizer(self) -> None:
        async def write() -> None:
            if self.has_finalizer:
                await self._write_finalizers([name for name in self._finalizers if name != names.FINALIZER])

        with contextlib.suppress(Gone):
            await self._write(write)
        self.hand_over()

    async def _write_finalizers(self, finalizers: list[str]) -> None:
        self.version = await self.cluster.write_finalizers(self.ref, self.version, finalizers)
        self._finalizers = finalizers

    def vanish(self) -> None:
        """Record that the object has left the cluster. What it has outside the cluster must still be cleaned up."""
        if not self.gone:
            self.gone_at = self.clock.steady()
            self._timer.stop()
            self._tracking.changed(self)

    def hand_over(self) -> None:
        """Record that the object is gone, and that nothing is left for it to clean up."""
        self.needs_cleanup = False
        self.vanish()
        self._tracking.changed(self)

    def set_condition(self, kind: ConditionType, holds: bool, cause: Cause, *, warn: bool | None = None) -> None:
        """Set a condition. A new status or reason also posts an Event, unless `warn` is None.

        The Event is a Warning if `warn` is True, and Normal if it is False.
        """
        status = "True" if holds else "False"
        message = cause.message[:_MESSAGE_LIMIT]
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
            last_transition_time=old.last_transition_time if old and same_status else timestamp(self.clock.now()),
            observed_generation=self.generation,
        )
        if warn is not None and not same_reason:
            self.event(cause, warn)
        self.save_soon(urgent=not same_reason)

    def set_error_condition(self, kind: ConditionType, cause: Cause | None) -> None:
        """Set a condition that is absent until there is a cause, and turns False once the cause has passed."""
        if cause:
            was_given_up = self.given_up
            self.set_condition(kind, True, cause, warn=True)
            if self.given_up and not was_given_up:
                self._tracking.changed(self)
        elif kind in self.conditions:
            self.set_condition(kind, False, Cause(Reason.RESOLVED, ""))

    def holds(self, kind: ConditionType) -> bool:
        return kind in self.conditions and self.conditions[kind].status == "True"

    def event(self, cause: Cause, warning: bool) -> None:
        self.cluster.event(self.ref, cause, warning)

    async def save(self) -> None:
        """Returns once the status, as it is now, is in the cluster."""

        async def write() -> None:
            self._timer.record_saving()
            status = await self._render()
            if status != self.stored:
                self.version = await self.cluster.write_status(self.ref, self.version, status)
                self.stored = status
                self._timer.written_at = self.clock.steady()

        try:
            await self._write(write)
        except BaseException:
            self.save_soon()
            raise

    def save_soon(self, urgent: bool = False) -> None:
        self._timer.record_change(urgent)

    @property
    def save_pending(self) -> bool:
        return self._timer.unsaved

    async def flush(self) -> None:
        """Make the last write before the operator stops."""
        if self.save_pending:
            with contextlib.suppress(Problem):
                await self.save()
        self._timer.stop()


def _readable_conditions(status: Body) -> dict[str, Condition]:
    """A condition that can't be read is dropped, since the next pass sets those that hold."""
    conditions = {}
    for item in status.get("conditions", []):
        with contextlib.suppress(ValidationError):
            conditions[item["type"]] = Condition.model_validate(item, extra="ignore")
    return conditions
