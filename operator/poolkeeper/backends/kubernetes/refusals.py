"""Remembers which jobs' pods the cluster refuses, and decides when to ask it again."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.backends.kubernetes.pod_body import settings_digest_of
from poolkeeper.backends.kubernetes.try_spec import TrySpec
from poolkeeper.jobs.snapshot import JobRef, JobSnapshot

# A refused pod is tested again after `_BACK_OFF` times as long as it has been refused, within these bounds in seconds.
_SOONEST = 0.5
_LATEST = 10.0
_BACK_OFF = 0.25
# Kubernetes' own checks look at no name, label, command or variable, and so quote none. Jobs whose pods have the same
# size can therefore share such a refusal.
_BY_SIZE_ALONE = (Reason.QUOTA_EXCEEDED, Reason.OUTSIDE_LIMIT_RANGE, Reason.POD_SECURITY_REFUSED)


@dataclass
class PodRefusal:
    """Records that the cluster refused a pod, since when, and when a dry run will test it again."""

    cause: Cause
    # The try that was refused.
    try_spec: TrySpec
    since: float
    test_at: float


def _size(snapshot: JobSnapshot) -> Hashable:
    """Returns all that Kubernetes' own checks can tell jobs apart by.

    A quota's scope can depend on a timeout, and a quota on ConfigMaps affects only jobs with files.
    """
    task = snapshot.task
    return task.base_request, task.disk, task.image, task.timeout is None, task.has_files


def _key(snapshot: JobSnapshot, try_spec: TrySpec, cause: Cause) -> Hashable:
    """Returns the key under which a refusal is remembered.

    Similar jobs at a quota share a key, so a long queue costs one test. A policy can tell jobs apart, so each job that
    one refuses gets its own key.
    """
    is_shared = cause.reason in _BY_SIZE_ALONE and try_spec.request == snapshot.task.base_request
    return _size(snapshot) if is_shared else snapshot.job


class Refusals:
    """Holds one pool's refused pods, so that their jobs create no more until a dry run passes.

    All times are by the steady clock.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, PodRefusal] = {}

    def __bool__(self) -> bool:
        return bool(self._known)

    def cause_of(self, snapshot: JobSnapshot) -> Cause | None:
        if not self._known:
            return None
        refusal = self._known.get(snapshot.job) or self._known.get(_size(snapshot))
        return refusal.cause if refusal else None

    def record(self, snapshot: JobSnapshot, try_spec: TrySpec, cause: Cause, now: float) -> None:
        self._known.setdefault(_key(snapshot, try_spec, cause), PodRefusal(cause, try_spec, now, now + _SOONEST))

    def record_test(self, snapshot: JobSnapshot, refusal: PodRefusal, cause: Cause | None, now: float) -> None:
        """Records the result of a dry run. `cause` is None if the pod would be admitted by now."""
        self._known.pop(_key(snapshot, refusal.try_spec, refusal.cause), None)
        if cause:
            pause = min(max(_SOONEST, (now - refusal.since) * _BACK_OFF), _LATEST)
            key = _key(snapshot, refusal.try_spec, cause)
            self._known[key] = PodRefusal(cause, refusal.try_spec, refusal.since, now + pause)

    def expect_free_quota(self, now: float) -> None:
        """Makes the tests of quota refusals due now, because a pod has gone, which may have freed some quota."""
        for refusal in self._known.values():
            if refusal.cause.reason is Reason.QUOTA_EXCEEDED:
                refusal.since = now
                refusal.test_at = now

    def drop_outdated(self, waiting: Mapping[JobRef, JobSnapshot], spec: PoolSpec) -> None:
        for key, refusal in list(self._known.items()):
            snapshot = waiting.get(refusal.try_spec.job)
            is_current = (
                snapshot is not None
                and refusal.try_spec.terms == settings_digest_of(spec, snapshot.task)
                and key == _key(snapshot, refusal.try_spec, refusal.cause)
            )
            if not is_current:
                del self._known[key]

    def due(self, now: float) -> list[PodRefusal]:
        due = [refusal for refusal in self._known.values() if refusal.test_at <= now]
        return sorted(due, key=lambda refusal: refusal.test_at)
