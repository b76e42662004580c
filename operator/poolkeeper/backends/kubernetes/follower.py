"""Matches a pool's pods with its jobs, and reports what has happened to their tasks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from pyroaring import BitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.pool_status import PodCounts
from poolkeeper.backends.kubernetes import setbacks
from poolkeeper.backends.kubernetes.backoff import StartBackoff
from poolkeeper.backends.kubernetes.budget import Held
from poolkeeper.backends.kubernetes.disruptions import Disruption, EndedBy
from poolkeeper.backends.kubernetes.pods import Pod, Stage
from poolkeeper.backends.kubernetes.recall import Stalled, is_stalled
from poolkeeper.backends.kubernetes.results import place_of, result_of
from poolkeeper.backends.kubernetes.ticket import Ticket
from poolkeeper.backends.kubernetes.watch import PodWatch
from poolkeeper.backends.protocol import Host
from poolkeeper.clock import Clock
from poolkeeper.jobs.facts import Ended, Requeued, Returned, Started
from poolkeeper.jobs.offer import JobRef, Offer
from poolkeeper.jobs.pool import Pool

# A kubelet that finds a pod gone gives its task the usual 30 s to stop.
_VANISHED_MAY_RUN = 35.0
_DELETED_BY_FORCE = Disruption(EndedBy.CLUSTER, "its pod was deleted by force")


class _Since(NamedTuple):
    state: tuple[Stage, Reason | None, tuple[str, ...]]
    # By the steady clock.
    at: float


class PodFollower:
    def __init__(
        self, pool: Pool, host: Host, clock: Clock, watch: PodWatch, tickets: dict[JobRef, dict[int, Ticket]]
    ) -> None:
        """`tickets` are the tries whose pods are still to be made."""
        self._pool, self._host, self._clock, self._watch, self._tickets = pool, host, clock, watch, tickets
        # As they were at the last look, by job and task.
        self._pods: dict[JobRef, dict[int, Pod]] = {}
        # Pods whose job has gone, or whose task is no longer this pool's to run.
        self.strays: list[Pod] = []
        self._since: dict[str, _Since] = {}
        # Pods that were torn out of the API while they ran, with when they must have stopped.
        self._vanished: dict[Pod, float] = {}
        self._backoff = StartBackoff()

    def take_in(self, offers: Iterable[Offer]) -> None:
        now, by_job = self._clock.steady(), defaultdict[JobRef, dict[int, Pod]](dict)
        pods = [*self._vanished_pods(now), *self._watch.of_pool(self._pool.name)]
        for pod in pods:
            by_job[pod.ticket.job][pod.ticket.task] = pod
        self._since = {pod.uid: self._since_of(pod, now) for pod in pods}
        self._pods, self.strays, tickets = {}, [], dict(self._tickets)
        self._tickets.clear()
        self._backoff.keep_only(self._has_tasks_to_start)
        for offer in offers:
            if offer.submitted or offer.job in by_job:
                self._follow(offer, by_job.pop(offer.job, {}), tickets.get(offer.job, {}))
        self.strays += [pod for rest in by_job.values() for pod in rest.values() if pod.name in self._watch.by_name]

    def _has_tasks_to_start(self, job: JobRef) -> bool:
        offer = self._host.offer(job)
        return offer is not None and offer.slots > len(offer.running)

    def _vanished_pods(self, now: float) -> Iterator[Pod]:
        for pod in self._watch.vanished.pop(self._pool.name, ()):
            may_run = pod.stage in (Stage.STARTING, Stage.RUNNING)
            self._vanished[pod] = now + (_VANISHED_MAY_RUN if may_run else 0)
        for pod, stopped_by in list(self._vanished.items()):
            if stopped_by > now:
                yield replace(pod, deadline=math.inf)
                continue
            del self._vanished[pod]
            offer = self._host.offer(pod.ticket.job)
            # Our own removal can show up here too, and by then the task may have a new pod.
            is_replaced = pod.name in self._watch.by_name or pod.ticket.task in self._tickets.get(pod.ticket.job, ())
            if offer and pod.ticket.task in offer.submitted and not is_replaced:
                deleted = replace(pod, disruption=_DELETED_BY_FORCE, deadline=0.0)
                self._host.report(offer.job, result_of(pod if pod.stage is Stage.ENDED else deleted, now))

    def _since_of(self, pod: Pod, now: float) -> _Since:
        state = (pod.stage, pod.trouble.reason if pod.trouble else None, pod.gates)
        known = self._since.get(pod.uid)
        return known if known and known.state == state else _Since(state, now)

    def _follow(self, offer: Offer, pods: dict[int, Pod], tickets: dict[int, Ticket]) -> None:
        job, now = offer.job, self._clock.now()
        if pods:
            self._pods[job] = pods
        if to_make := {task: each for task, each in tickets.items() if task in offer.submitted and task not in pods}:
            self._tickets[job] = to_make
        if lacking := offer.submitted - BitMap([*pods, *to_make]):
            self._host.report(job, Returned(lacking))
        for task, pod in pods.items():
            if task not in offer.submitted:
                self.strays += [pod] if pod.stage is not Stage.ENDED else []
            elif pod.stage is Stage.ENDED:
                self._report_end(offer, pod)
            elif setbacks.is_lost(pod, now):
                self._host.report(job, Requeued(BitMap([task])))
            elif pod.stage is Stage.RUNNING and task not in offer.running:
                self._backoff.record_start(job)
                self._host.report(job, Started(task, pod.started or now, place_of(pod)))

    def _report_end(self, offer: Offer, pod: Pod) -> None:
        task, result = pod.ticket.task, result_of(pod, self._clock.now())
        if cause := setbacks.of_failed_start(pod):
            self._backoff.record_failure(offer.job, cause, self._clock.steady())
        elif pod.started and task not in offer.running:
            self._backoff.record_start(offer.job)
        if pod.started or isinstance(result, Ended):
            self._host.report(offer.job, Started(task, pod.started or pod.created, place_of(pod)))
        # In a job that was stopped, we ended the try ourselves.
        self._host.report(offer.job, Returned(BitMap([task])) if offer.over and pod.disruption else result)

    def offers_with_pods(self) -> list[Offer]:
        return [offer for job in self._pods if (offer := self._host.offer(job))]

    def _present(self, job: JobRef) -> Iterator[Pod]:
        """Without those that we have removed since the last look."""
        for pod in self._pods.get(job, {}).values():
            known = self._watch.by_name.get(pod.name)
            if pod.stage is not Stage.ENDED or (known and known.uid == pod.uid):
                yield pod

    def tasks_with_pods(self, job: JobRef) -> BitMap:
        """A pod of another run of the job has the same name, so it counts too."""
        leaving = [pod for pod in self.strays if pod.ticket.job.uid == job.uid and pod.name in self._watch.by_name]
        return BitMap(pod.ticket.task for pod in (*self._present(job), *leaving))

    def ended_of(self, job: JobRef) -> list[Pod]:
        return [pod for pod in self._present(job) if pod.stage is Stage.ENDED]

    def _setback(self, pod: Pod) -> Cause | None:
        return setbacks.of_pod(pod, self._clock.steady() - self._since[pod.uid].at, self._clock.now())

    def setback_of(self, job: JobRef) -> Cause | None:
        now = self._clock.steady()
        pods = list(self._present(job))
        faults = filter(None, map(self._setback, pods))
        gates = filter(None, (setbacks.of_gate(pod, now - self._since[pod.uid].at) for pod in pods))
        return next(faults, None) or self._backoff.cause_of(job) or next(gates, None)

    def new_pods_allowed(self, job: JobRef) -> int | None:
        """None unless the job's pods have been failing to start."""
        if not self._backoff:
            return None
        starting = sum(pod.stage in (Stage.UNSCHEDULED, Stage.STARTING) for pod in self._present(job))
        return self._backoff.new_pods_allowed(job, starting + len(self._tickets.get(job, ())), self._clock.steady())

    def stalled_of(self, job: JobRef) -> list[Stalled]:
        now, pods = self._clock.steady(), filter(is_stalled, self._present(job))
        return [Stalled(pod, now - self._since[pod.uid].at, self._setback(pod)) for pod in pods]

    def _all(self) -> Iterator[Pod]:
        return (pod for job in self._pods for pod in self._present(job))

    def held(self, offers: Mapping[JobRef, Offer]) -> list[Held]:
        with_pods = (Held(pod.ticket, pod) for pod in self._all() if pod.stage is not Stage.ENDED)
        without = (Held(ticket, None) for tickets in self._tickets.values() for ticket in tickets.values())
        return [each for each in (*with_pods, *without) if each.ticket.job in offers]

    @property
    def is_waiting(self) -> bool:
        """Whether time alone may change what is said of a pod."""
        if self._vanished or self._backoff or any(self._tickets.values()):
            return True
        return any(pod.stage is not Stage.RUNNING or pod.deleting for pod in self._all())

    def _timeouts(self) -> Iterator[tuple[Pod, float]]:
        """With the seconds that are left. A start is rounded down to a whole second, so one is added."""
        now = self._clock.now()
        for pod in self._all():
            if pod.ticket.timeout and pod.started and not (pod.exit or pod.deleting or pod.stage is Stage.ENDED):
                yield pod, pod.started + 1 + pod.ticket.timeout - now

    def until_next_timeout(self) -> float:
        return min((left for _, left in self._timeouts()), default=math.inf)

    def timed_out(self) -> dict[JobRef, list[Pod]]:
        by_job = defaultdict(list)
        for pod, left in self._timeouts():
            if left <= 0:
                by_job[pod.ticket.job].append(pod)
        return by_job

    def counts(self) -> PodCounts:
        ending = Stage.ENDED
        stages = Counter(ending if pod.deleting else pod.stage for pod in self._watch.of_pool(self._pool.name))
        return PodCounts(
            unscheduled=stages[Stage.UNSCHEDULED],
            starting=stages[Stage.STARTING],
            running=stages[Stage.RUNNING],
            ending=stages[ending],
        )
