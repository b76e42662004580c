"""Creates the pods of admitted tries, and keeps track of what the cluster refuses."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from pyroaring import BitMap

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.backends import kube_api
from poolkeeper.backends.accounts import CALLS_AT_ONCE, each
from poolkeeper.backends.kind import Ports
from poolkeeper.backends.kube_api import ApiRefusal, Json, KubeApi
from poolkeeper.backends.kubernetes import setbacks
from poolkeeper.backends.kubernetes.access import Permits
from poolkeeper.backends.kubernetes.calls import PodCalls
from poolkeeper.backends.kubernetes.pod_body import files_map_name, pod_body, terms_of
from poolkeeper.backends.kubernetes.pods import pods_path
from poolkeeper.backends.kubernetes.ticket import Ticket
from poolkeeper.backends.kubernetes.watch import PodWatch
from poolkeeper.backends.protocol import Host
from poolkeeper.scheduling import launcher
from poolkeeper.scheduling.facts import Returned
from poolkeeper.scheduling.offer import JobRef, Offer
from poolkeeper.scheduling.pool import Pool

# Of one job, so that a pass stays short.
_PODS_A_PASS = 128
# A refusal is tested again after a share of the time that it has lasted, within these bounds.
_SOONEST, _LATEST, _BACK_OFF = 0.5, 10.0, 0.25
# These say nothing about the pod itself.
_PASSING_STATUSES = (401, 408, 429)


@dataclass
class _Refusal:
    cause: Cause
    # The try that was refused.
    ticket: Ticket
    since: float
    test_at: float


class Starter:
    def __init__(self, pool: Pool, host: Host, ports: Ports, api: KubeApi, watch: PodWatch, permits: Permits) -> None:
        self._pool, self._host, self._clock, self._api, self._watch = pool, host, ports.clock, api, watch
        self._permits, self._calls = permits, PodCalls(api, pool.namespace)
        # Tries that are claimed, and whose pod is not known to exist, by job and task.
        self.tickets: dict[JobRef, dict[int, Ticket]] = {}
        # By the shape of the pod, so that a long queue of like jobs costs one test.
        self._refusals: dict[Hashable, _Refusal] = {}
        # The jobs whose files are in their ConfigMap.
        self.with_files: set[JobRef] = set()

    def _shape(self, offer: Offer) -> Hashable:
        task = offer.task
        secrets = tuple(key.name for key in task.inputs.secret_keys.values()) if task.inputs else ()
        return task.base_request, task.disk, task.image, secrets

    def refusal_of(self, offer: Offer) -> Cause | None:
        refusal = self._refusals.get(self._shape(offer)) if self._refusals else None
        return refusal.cause if refusal else None

    def expect_room(self) -> None:
        """A pod has gone, which may have freed some quota."""
        for refusal in self._refusals.values():
            if refusal.cause.reason is Reason.QUOTA_EXCEEDED:
                refusal.since = refusal.test_at = self._clock.steady()

    async def test_refusals(self, offers: Sequence[Offer]) -> None:
        """With a dry run, which takes no place in the budget and no write to a job."""
        if not self._refusals:
            return
        now, waiting = self._clock.steady(), {offer.job: offer for offer in offers if offer.startable}
        for shape, refusal in list(self._refusals.items()):
            offer = waiting.get(refusal.ticket.job)
            if offer is None or refusal.ticket.terms != terms_of(self._pool.spec, offer.task):
                del self._refusals[shape]
        due = sorted((each for each in self._refusals.values() if each.test_at <= now), key=lambda each: each.test_at)
        await each(self._test(waiting[refusal.ticket.job], refusal) for refusal in due[:CALLS_AT_ONCE])

    async def _test(self, offer: Offer, refusal: _Refusal) -> None:
        now = self._clock.steady()
        if cause := await self._create(offer, refusal.ticket, dry_run=True):
            refusal.cause = cause
            refusal.test_at = now + min(max(_SOONEST, (now - refusal.since) * _BACK_OFF), _LATEST)
        else:
            self._refusals.pop(self._shape(offer), None)

    async def start(self, offer: Offer) -> None:
        """One pod goes ahead, so that a job which is refused doesn't send hundreds."""
        await self._host.secure(offer.job)
        tickets = list(self.tickets.get(offer.job, {}).values())
        await each(self._start_one(offer, ticket) for ticket in tickets[:1])
        await each(self._start_one(offer, ticket) for ticket in tickets[1:_PODS_A_PASS])
        if len(tickets) > _PODS_A_PASS:
            self._host.wake()

    async def _start_one(self, offer: Offer, ticket: Ticket) -> None:
        """After a call with no clear answer the ticket stays, since the pod may exist."""
        if offer.held or ticket.terms != terms_of(self._pool.spec, offer.task):
            await self._hand_back(ticket)
        elif cause := self.refusal_of(offer) or await self._create(offer, ticket):
            now = self._clock.steady()
            self._refusals.setdefault(self._shape(offer), _Refusal(cause, ticket, now, now + _SOONEST))
            self._host.report(offer.job, Returned(BitMap([ticket.task])))
        self.tickets.get(offer.job, {}).pop(ticket.task, None)

    async def _hand_back(self, ticket: Ticket) -> None:
        """For a try from before an edit, as of the pool's storage. An earlier call may have made its pod."""
        if body := await kube_api.read_if_there(self._api, pods_path(self._pool.namespace, ticket.pod_name)):
            self._watch.note(body)
        else:
            self._host.report(ticket.job, Returned(BitMap([ticket.task])))
        self._host.wake()

    async def _create(self, offer: Offer, ticket: Ticket, dry_run: bool = False) -> Cause | None:
        """Returns why it was refused, if it was."""
        owner = kube_api.job_as_owner(offer.job.name, self._host.resource_uid(offer.job))
        # The pool may be edited while the calls below are out.
        body = pod_body(self._pool, offer.task, ticket, owner)
        try:
            await self._permits.secret_values(offer.task)
            await self._provide_files(offer, owner)
            created = await self._calls.create(body, dry_run)
        except ApiRefusal as refusal:
            if refusal.status >= 500 or refusal.status in _PASSING_STATUSES:
                raise
            if refusal.status == kube_api.CONFLICT:
                return await self._adopt(ticket)
            return setbacks.of_refusal(offer.task.redact(refusal.said))
        except Problem as problem:
            if problem.cause.reason is Reason.KUBERNETES_UNAVAILABLE:
                raise
            return problem.cause
        if not dry_run:
            self._watch.note(created)
        return None

    async def _adopt(self, ticket: Ticket) -> Cause | None:
        """The name is taken: by this try if an answer was lost, or by the one before, which is still leaving."""
        body = await kube_api.read_if_there(self._api, pods_path(self._pool.namespace, ticket.pod_name))
        if body is None:
            raise Problem(Reason.KUBERNETES_UNAVAILABLE, f"pod {ticket.pod_name} could not be created just now")
        self._watch.note(body)
        if ticket.pod_name in self._watch.by_name:
            return None
        advice = "if it stays, see what holds it with kubectl describe pod"
        return Cause(Reason.POD_REFUSED, f"an earlier pod {ticket.pod_name} is still there; {advice}")

    async def _provide_files(self, offer: Offer, owner: Json) -> None:
        if offer.task.has_files and offer.job not in self.with_files:
            content = {"data": launcher.job_variables(offer.task, offer.job.uid)}
            await kube_api.write_config_map(self._api, self._pool.namespace, files_map_name(offer.job), owner, content)
            self.with_files.add(offer.job)

    async def end(self, offer: Offer) -> None:
        self.with_files.discard(offer.job)
        if offer.task.has_files:
            await kube_api.delete_config_map(self._api, self._pool.namespace, files_map_name(offer.job))
