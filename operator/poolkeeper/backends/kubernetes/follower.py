"""Matches a pool's pods with its jobs, and reports what has happened to their tasks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from pyroaring import BitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.pool_status import PodCounts
from poolkeeper.backends.kubernetes import wait_causes
from poolkeeper.backends.kubernetes.backoff import StartBackoff
from poolkeeper.backends.kubernetes.budget import BookedTry
from poolkeeper.backends.kubernetes.disruptions import Disruption, EndedBy
from poolkeeper.backends.kubernetes.pods import Pod, Stage
from poolkeeper.backends.kubernetes.results import place_of, result_of
from poolkeeper.backends.kubernetes.stalled import StalledPod, is_stalled
from poolkeeper.backends.kubernetes.try_spec import TrySpec
from poolkeeper.backends.kubernetes.watch import PodWatch
from poolkeeper.backends.protocol import Host
from poolkeeper.clock import Clock
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef, JobSnapshot
from poolkeeper.jobs.task_events import Ended, Requeued, Returned, Started

# A kubelet that finds a pod gone gives its task the usual 30 s to stop.
_VANISHED_MAY_RUN = 35.0
_DELETED_BY_FORCE = Disruption(EndedBy.CLUSTER, "its pod was deleted by force")


class _StateSince(NamedTuple):
    """A pod has been in `state` since the time `at`."""

    state: tuple[Stage, Reason | None, tuple[str, ...]]
    # A time of the steady clock.
    at: float


class PodFollower:
    """Turns the state of one pool's pods into task events, and knows which pods are stalled, ended or timed out."""

    def __init__(
        self, pool: Pool, host: Host, clock: Clock, watch: PodWatch, try_specs: dict[JobRef, dict[int, TrySpec]]
    ) -> None:
        """`try_specs` are the tries whose pods are still to be made."""
        self._pool = pool
        self._host = host
        self._clock = clock
        self._watch = watch
        self._try_specs = try_specs
        # The pool's pods at the last `sync`, by job and task.
        self._pods: dict[JobRef, dict[int, Pod]] = {}
        # Pods whose job has gone, or whose task is no longer this pool's to run.
        self.orphans: list[Pod] = []
        # When each pod's state last changed, by the pod's uid.
        self._since: dict[str, _StateSince] = {}
        # Pods that were deleted by force, each with the steady time by which its task must have stopped.
        self._vanished: dict[Pod, float] = {}
        self._backoff = StartBackoff()

    def sync(self, snapshots: Iterable[JobSnapshot]) -> None:
        """Matches the watch's pods with the jobs' snapshots, and reports the task events that follow."""
        now = self._clock.steady()
        by_job = defaultdict[JobRef, dict[int, Pod]](dict)
        pods = [*self._vanished_pods(now), *self._watch.of_pool(self._pool.name)]
        for pod in pods:
            by_job[pod.try_spec.job][pod.try_spec.task] = pod
        self._since = {pod.uid: self._since_of(pod, now) for pod in pods}
        self._pods = {}
        self.orphans = []
        try_specs = dict(self._try_specs)
        self._try_specs.clear()
        self._backoff.keep_only(self._has_tasks_to_start)
        for snapshot in snapshots:
            if snapshot.submitted or snapshot.job in by_job:
                self._follow(snapshot, by_job.pop(snapshot.job, {}), try_specs.get(snapshot.job, {}))
        for without_job in by_job.values():
            self.orphans += [pod for pod in without_job.values() if pod.name in self._watch.by_name]

    def _has_tasks_to_start(self, job: JobRef) -> bool:
        snapshot = self._host.snapshot(job)
        return snapshot is not None and snapshot.slots > len(snapshot.running)

    def _vanished_pods(self, now: float) -> Iterator[Pod]:
        """Yields the force-deleted pods whose tasks may still be running, and reports the end of the others."""
        for pod in self._watch.vanished.pop(self._pool.name, ()):
            may_run = pod.stage in (Stage.STARTING, Stage.RUNNING)
            self._vanished[pod] = now + (_VANISHED_MAY_RUN if may_run else 0)
        for pod, stopped_by in list(self._vanished.items()):
            if stopped_by > now:
                yield replace(pod, deadline=math.inf)
            else:
                del self._vanished[pod]
                self._report_vanished(pod)

    def _report_vanished(self, pod: Pod) -> None:
        job = pod.try_spec.job
        task = pod.try_spec.task
        snapshot = self._host.snapshot(job)
        # A pod that we removed ourselves can count as vanished too, and by then its task may have a new pod.
        is_replaced = pod.name in self._watch.by_name or task in self._try_specs.get(job, ())
        if snapshot and task in snapshot.submitted and not is_replaced:
            if pod.stage is not Stage.ENDED:
                pod = replace(pod, disruption=_DELETED_BY_FORCE, deadline=0.0)
            self._host.report(snapshot.job, result_of(pod, self._clock.now()))

    def _since_of(self, pod: Pod, now: float) -> _StateSince:
        state = (pod.stage, pod.wait_cause.reason if pod.wait_cause else None, pod.gates)
        known = self._since.get(pod.uid)
        if known and known.state == state:
            return known
        return _StateSince(state, now)

    def _follow(self, snapshot: JobSnapshot, pods: dict[int, Pod], try_specs: dict[int, TrySpec]) -> None:
        job = snapshot.job
        now = self._clock.now()
        if pods:
            self._pods[job] = pods
        to_create = {
            task: try_spec for task, try_spec in try_specs.items() if task in snapshot.submitted and task not in pods
        }
        if to_create:
            self._try_specs[job] = to_create
        if without_pod := snapshot.submitted - BitMap([*pods, *to_create]):
            self._host.report(job, Returned(without_pod))
        for task, pod in pods.items():
            if task not in snapshot.submitted:
                if pod.stage is not Stage.ENDED:
                    self.orphans.append(pod)
            elif pod.stage is Stage.ENDED:
                self._report_end(snapshot, pod)
            elif wait_causes.is_lost(pod, now):
                self._host.report(job, Requeued(BitMap([task])))
            elif pod.stage is Stage.RUNNING and task not in snapshot.running:
                self._backoff.record_start(job)
                self._host.report(job, Started(task, pod.started or now, place_of(pod)))

    def _report_end(self, snapshot: JobSnapshot, pod: Pod) -> None:
        task = pod.try_spec.task
        result = result_of(pod, self._clock.now())
        if cause := wait_causes.of_failed_start(pod):
            self._backoff.record_failure(snapshot.job, cause, self._clock.steady())
        elif pod.started and task not in snapshot.running:
            self._backoff.record_start(snapshot.job)
        if pod.started or isinstance(result, Ended):
            self._host.report(snapshot.job, Started(task, pod.started or pod.created, place_of(pod)))
        if (snapshot.over or task in snapshot.to_cancel) and pod.disruption:
            # The job or the task was stopped, so we ended the try ourselves.
            self._host.report(snapshot.job, Returned(BitMap([task]), pod.exit.at if pod.exit else None))
        else:
            self._host.report(snapshot.job, result)

    def snapshots_with_pods(self) -> list[JobSnapshot]:
        return [snapshot for job in self._pods if (snapshot := self._host.snapshot(job))]

    def _present(self, job: JobRef) -> Iterator[Pod]:
        """Yields the job's pods, without those that we have removed since the last `sync`."""
        for pod in self._pods.get(job, {}).values():
            known = self._watch.by_name.get(pod.name)
            if pod.stage is not Stage.ENDED or (known and known.uid == pod.uid):
                yield pod

    def tasks_with_pods(self, job: JobRef) -> BitMap:
        """Returns the tasks whose pod name is taken. A pod of another run of the job takes the same name."""
        leaving = [pod for pod in self.orphans if pod.try_spec.job.uid == job.uid and pod.name in self._watch.by_name]
        return BitMap(pod.try_spec.task for pod in (*self._present(job), *leaving))

    def ended_of(self, job: JobRef) -> list[Pod]:
        return [pod for pod in self._present(job) if pod.stage is Stage.ENDED]

    def cancelled_of(self, snapshot: JobSnapshot) -> list[Pod]:
        """Returns the pods that have yet to end, though their tasks are cancelled."""
        if not snapshot.to_cancel:
            return []
        pods = self._present(snapshot.job)
        return [pod for pod in pods if pod.try_spec.task in snapshot.to_cancel and pod.stage is not Stage.ENDED]

    def _wait_cause(self, pod: Pod) -> Cause | None:
        return wait_causes.of_pod(pod, self._clock.steady() - self._since[pod.uid].at, self._clock.now())

    def wait_cause_of(self, job: JobRef) -> Cause | None:
        now = self._clock.steady()
        pods = list(self._present(job))
        faults = filter(None, map(self._wait_cause, pods))
        gates = filter(None, (wait_causes.of_gate(pod, now - self._since[pod.uid].at) for pod in pods))
        return next(faults, None) or self._backoff.cause_of(job) or next(gates, None)

    def new_pods_allowed(self, job: JobRef) -> int | None:
        """Returns how many pods the job may create now. None, for no limit, unless its pods are failing to start."""
        if not self._backoff:
            return None
        starting = sum(pod.stage in (Stage.UNSCHEDULED, Stage.STARTING) for pod in self._present(job))
        return self._backoff.new_pods_allowed(job, starting + len(self._try_specs.get(job, ())), self._clock.steady())

    def stalled_of(self, job: JobRef) -> list[StalledPod]:
        now = self._clock.steady()
        pods = filter(is_stalled, self._present(job))
        return [StalledPod(pod, now - self._since[pod.uid].at, self._wait_cause(pod)) for pod in pods]

    def is_deleting_unscheduled_pod(self, job: JobRef) -> bool:
        return any(pod.deleting and not pod.node for pod in self._present(job))

    def _all(self) -> Iterator[Pod]:
        return (pod for job in self._pods for pod in self._present(job))

    def booked_tries(self, snapshots: Mapping[JobRef, JobSnapshot]) -> list[BookedTry]:
        with_pod = [BookedTry(pod.try_spec, pod) for pod in self._all() if pod.stage is not Stage.ENDED]
        without_pod = [
            BookedTry(try_spec, None) for try_specs in self._try_specs.values() for try_spec in try_specs.values()
        ]
        return [booked for booked in with_pod + without_pod if booked.try_spec.job in snapshots]

    @property
    def is_waiting(self) -> bool:
        """Whether what is reported of a pod may change through time alone, with no event from the watch."""
        if self._vanished or self._backoff or any(self._try_specs.values()):
            return True
        return any(pod.stage is not Stage.RUNNING or pod.deleting for pod in self._all())

    def _timeouts(self) -> Iterator[tuple[Pod, float]]:
        """Yields each running pod that has a timeout, with the seconds that it has left.

        Kubernetes rounds a start time down to a whole second, so one second is added.
        """
        now = self._clock.now()
        for pod in self._all():
            if pod.try_spec.timeout and pod.started and not (pod.exit or pod.deleting or pod.stage is Stage.ENDED):
                yield pod, pod.started + 1 + pod.try_spec.timeout - now

    def until_next_timeout(self) -> float:
        return min((left for _, left in self._timeouts()), default=math.inf)

    def timed_out(self) -> dict[JobRef, list[Pod]]:
        by_job = defaultdict(list)
        for pod, left in self._timeouts():
            if left <= 0:
                by_job[pod.try_spec.job].append(pod)
        return by_job

    def counts(self) -> PodCounts:
        stages = Counter(Stage.ENDED if pod.deleting else pod.stage for pod in self._watch.of_pool(self._pool.name))
        return PodCounts(
            unscheduled=stages[Stage.UNSCHEDULED],
            starting=stages[Stage.STARTING],
            running=stages[Stage.RUNNING],
            ending=stages[Stage.ENDED],
        )
