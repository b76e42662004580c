"""Which jobs' pods the cluster refuses, and when to ask it again."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.backends.kubernetes.pod_body import terms_of
from poolkeeper.backends.kubernetes.try_spec import TrySpec
from poolkeeper.jobs.snapshot import JobRef, JobSnapshot

# A refusal is tested again after a share of the time that it has lasted, within these bounds.
_SOONEST, _LATEST, _BACK_OFF = 0.5, 10.0, 0.25
# Kubernetes' own checks look at no name, label, command or variable, and so quote none.
_BY_SIZE_ALONE = (Reason.QUOTA_EXCEEDED, Reason.OUTSIDE_LIMIT_RANGE, Reason.POD_SECURITY_REFUSED)


@dataclass
class PodRefusal:
    cause: Cause
    # The try that was refused.
    try_spec: TrySpec
    since: float
    test_at: float


def _size(snapshot: JobSnapshot) -> Hashable:
    """A quota's scope can depend on a timeout, and one on ConfigMaps meets only jobs with files."""
    task = snapshot.task
    return task.base_request, task.disk, task.image, task.timeout is None, task.has_files


def _key(snapshot: JobSnapshot, try_spec: TrySpec, cause: Cause) -> Hashable:
    """A long queue of like jobs at a quota costs one test. A policy can tell jobs apart, so each gets its own."""
    is_shared = cause.reason in _BY_SIZE_ALONE and try_spec.request == snapshot.task.base_request
    return _size(snapshot) if is_shared else snapshot.job


class Refusals:
    """Times are by the steady clock."""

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
        """`cause` is None if the pod would be admitted by now."""
        self._known.pop(_key(snapshot, refusal.try_spec, refusal.cause), None)
        if cause:
            test_at = now + min(max(_SOONEST, (now - refusal.since) * _BACK_OFF), _LATEST)
            self._known[_key(snapshot, refusal.try_spec, cause)] = PodRefusal(
                cause, refusal.try_spec, refusal.since, test_at
            )

    def expect_room(self, now: float) -> None:
        """A pod has gone, which may have freed some quota."""
        for refusal in self._known.values():
            if refusal.cause.reason is Reason.QUOTA_EXCEEDED:
                refusal.since = refusal.test_at = now

    def drop_outdated(self, waiting: Mapping[JobRef, JobSnapshot], spec: PoolSpec) -> None:
        for key, refusal in list(self._known.items()):
            snapshot = waiting.get(refusal.try_spec.job)
            is_current = snapshot and refusal.try_spec.terms == terms_of(spec, snapshot.task)
            if not (snapshot and is_current and key == _key(snapshot, refusal.try_spec, refusal.cause)):
                del self._known[key]

    def due(self, now: float) -> list[PodRefusal]:
        return sorted((each for each in self._known.values() if each.test_at <= now), key=lambda each: each.test_at)
