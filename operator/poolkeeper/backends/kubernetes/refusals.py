"""Which jobs' pods the cluster refuses, and when to ask it again."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.backends.kubernetes.pod_body import terms_of
from poolkeeper.backends.kubernetes.ticket import Ticket
from poolkeeper.jobs.offer import JobRef, Offer

# A refusal is tested again after a share of the time that it has lasted, within these bounds.
_SOONEST, _LATEST, _BACK_OFF = 0.5, 10.0, 0.25
# Kubernetes' own checks look at no name, label, command or variable, and so quote none.
_BY_SIZE_ALONE = (Reason.QUOTA_EXCEEDED, Reason.OUTSIDE_LIMIT_RANGE, Reason.POD_SECURITY_REFUSED)


@dataclass
class PodRefusal:
    cause: Cause
    # The try that was refused.
    ticket: Ticket
    since: float
    test_at: float


def _size(offer: Offer) -> Hashable:
    """A quota's scope can depend on a timeout, and one on ConfigMaps meets only jobs with files."""
    task = offer.task
    return task.base_request, task.disk, task.image, task.timeout is None, task.has_files


def _key(offer: Offer, ticket: Ticket, cause: Cause) -> Hashable:
    """A long queue of like jobs at a quota costs one test. A policy can tell jobs apart, so each gets its own."""
    is_shared = cause.reason in _BY_SIZE_ALONE and ticket.request == offer.task.base_request
    return _size(offer) if is_shared else offer.job


class Refusals:
    """Times are by the steady clock."""

    def __init__(self) -> None:
        self._known: dict[Hashable, PodRefusal] = {}

    def __bool__(self) -> bool:
        return bool(self._known)

    def cause_of(self, offer: Offer) -> Cause | None:
        if not self._known:
            return None
        refusal = self._known.get(offer.job) or self._known.get(_size(offer))
        return refusal.cause if refusal else None

    def record(self, offer: Offer, ticket: Ticket, cause: Cause, now: float) -> None:
        self._known.setdefault(_key(offer, ticket, cause), PodRefusal(cause, ticket, now, now + _SOONEST))

    def record_test(self, offer: Offer, refusal: PodRefusal, cause: Cause | None, now: float) -> None:
        """`cause` is None if the pod would be admitted by now."""
        self._known.pop(_key(offer, refusal.ticket, refusal.cause), None)
        if cause:
            test_at = now + min(max(_SOONEST, (now - refusal.since) * _BACK_OFF), _LATEST)
            self._known[_key(offer, refusal.ticket, cause)] = PodRefusal(cause, refusal.ticket, refusal.since, test_at)

    def expect_room(self, now: float) -> None:
        """A pod has gone, which may have freed some quota."""
        for refusal in self._known.values():
            if refusal.cause.reason is Reason.QUOTA_EXCEEDED:
                refusal.since = refusal.test_at = now

    def drop_outdated(self, waiting: Mapping[JobRef, Offer], spec: PoolSpec) -> None:
        for key, refusal in list(self._known.items()):
            offer = waiting.get(refusal.ticket.job)
            is_current = offer and refusal.ticket.terms == terms_of(spec, offer.task)
            if not (offer and is_current and key == _key(offer, refusal.ticket, refusal.cause)):
                del self._known[key]

    def due(self, now: float) -> list[PodRefusal]:
        return sorted((each for each in self._known.values() if each.test_at <= now), key=lambda each: each.test_at)
