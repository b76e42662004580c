"""Admits tasks within the pool's budget, and gives each a pod until its result is recorded."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from functools import partial

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.storage import StorageAddress
from poolkeeper.api.units import UNLIMITED, Resources
from poolkeeper.backends.accounts import run_concurrently
from poolkeeper.backends.history import RunHistory, RunId, tasks_by_run
from poolkeeper.backends.kube_api import KubeApi
from poolkeeper.backends.kubernetes import recall, setbacks
from poolkeeper.backends.kubernetes.access import Permits
from poolkeeper.backends.kubernetes.budget import PodBudget
from poolkeeper.backends.kubernetes.calls import PodCalls
from poolkeeper.backends.kubernetes.collector import Collector
from poolkeeper.backends.kubernetes.follower import PodFollower
from poolkeeper.backends.kubernetes.pod_body import terms_of
from poolkeeper.backends.kubernetes.pods import Pod, Stage
from poolkeeper.backends.kubernetes.starter import Starter
from poolkeeper.backends.kubernetes.try_spec import TrySpec
from poolkeeper.backends.kubernetes.watch import PodWatch
from poolkeeper.backends.protocol import Applied, Host
from poolkeeper.backends.provider import Context
from poolkeeper.backends.storage_files import StorageFiles, write_if_missing
from poolkeeper.jobs.pool import Pool, stated_node
from poolkeeper.jobs.snapshot import Assignment, JobRef, JobSnapshot
from poolkeeper.jobs.task import TaskSpec
from poolkeeper.jobs.task_events import EndedTry, Waiting
from poolkeeper.planning.autoscaling import Target
from poolkeeper.planning.observation import Observation
from poolkeeper.planning.placement import place
from poolkeeper.planning.slices import Booking
from poolkeeper.storage import Store, open_store

LOGS = "kubectl logs "
_DEFAULT_NODE = Resources(4000, UNLIMITED, 0)
# How often it looks while something waits for time alone.
_LOOK_AGAIN = 1.0
# During a shortage, spot is tried again after this many times as long as a try may wait for it.
_SPOT_RETRY_FACTOR = 3


def budget_node(spec: PoolSpec) -> Resources:
    return stated_node(spec, _DEFAULT_NODE)


class PodBackend:
    def __init__(self, pool: Pool, host: Host, context: Context, api: KubeApi, watch: PodWatch) -> None:
        self._pool, self._host, self._context, self._watch = pool, host, context, watch
        self.conditions: dict[ConditionType, Cause] = {}
        self._permits, self._calls = Permits(pool, host, api, context.pace.poll), PodCalls(api, pool.namespace)
        self._starter = Starter(pool, host, context, api, watch, self._permits)
        self._collector = Collector(pool, host, api, watch, self._permits)
        self._follower = PodFollower(pool, host, context.clock, watch, self._starter.try_specs)
        self._budget = PodBudget(pool)
        # A claim need not be a FUSE mount, even if it shows a bucket.
        self._storage_files = StorageFiles(pool, host, context, write_if_missing, weaker_proof="")
        self._problem: Cause | None = None
        # The pods that this pass takes back, and what each job was last told.
        self._recalled: dict[JobRef, list[Pod]] = {}
        self._waits: dict[JobRef, Cause] = {}
        self._shown_waits: set[JobRef] = set()
        self._alarm: asyncio.TimerHandle | None = None
        watch.listeners[pool.name] = host.wake
        status = pool.status
        dedicated = status.target_dedicated_nodes
        self._budget.resize(
            min(status.target_nodes, pool.spec.node_limit - dedicated) if pool.spec.on_spot else 0, dedicated
        )

    async def node_size(self) -> Resources:
        return budget_node(self._pool.spec)

    def check(self, task: TaskSpec) -> Sequence[Cause]:
        lacks = {
            "a pod needs an image; set spec.image": not task.image,
            "env from secretManager needs a Google pool; use secretKeyRef": task.secret_paths,
            "a kubernetes pool mounts no volumes; set its storage.persistentVolumeClaim": task.volumes,
        }
        return [Cause(Reason.UNSUPPORTED_BY_BACKEND, message) for message, holds in lacks.items() if holds]

    async def active_jobs(self) -> Collection[str]:
        """`observe` ends every pod that no ledger knows."""
        return ()

    async def check_history(
        self, snapshot: JobSnapshot, first_run: int, earlier_pools: Sequence[str] = ()
    ) -> RunHistory:
        await self._watch.require_current()
        job = snapshot.job
        pods = [pod for pod in self._watch.of_pool(self._pool.name) if pod.try_spec.job.uid == job.uid]
        unknown = [pod for pod in pods if pod.try_spec.job != job or pod.try_spec.task not in snapshot.submitted]
        running = [pod for pod in unknown if pod.stage is not Stage.ENDED]
        await run_concurrently(map(self._stop, running))
        self._require_nodes(running)
        with_pods = [(RunId.of(pod.try_spec.job), [pod.try_spec.task]) for pod in pods]
        return RunHistory(tasks_by_run([*with_pods, *await self._collector.kept_tasks(job)]), is_ending=bool(running))

    def _require_nodes(self, pods: Sequence[Pod]) -> None:
        """Nobody can say that a pod on a lost node has stopped."""
        now = self._context.clock.now()
        if lost := next((pod for pod in pods if setbacks.is_lost(pod, now)), None):
            raise Problem(*setbacks.node_lost(lost))

    async def observe(self, snapshots: Sequence[JobSnapshot]) -> Observation:
        await self._watch.require_current()
        follower = self._follower
        self._problem = await self._permits.pool_problem()
        follower.take_in(self._host.snapshots())
        await self._host.follow(filter(self._has_retry_waiting, follower.snapshots_with_pods()), self._clear_ended)
        await run_concurrently(map(self._end_stray, follower.strays))
        await self._starter.test_refusals(list(self._host.snapshots()))
        current = {snapshot.job: snapshot for snapshot in self._host.snapshots()}
        self._collector.keep_only(current)
        self._budget.book(follower.held(current), current, self._context.clock.now())
        self._explain(current)
        self._pool.status.pods = follower.counts()
        self._pool.status.copy_image = self._context.settings.copy_image if self._pool.spec.storage else None
        seen = self._budget.observe(filter(self._may_start, current.values()))
        seen.problem = self._problem
        self._set_alarm(seen)
        return seen

    def _has_retry_waiting(self, snapshot: JobSnapshot) -> bool:
        """A retry needs its pod's name at once. Other pods wait for the save that the next claims need anyway."""
        return any(pod.try_spec.task in snapshot.ready for pod in self._follower.ended_of(snapshot.job))

    async def _clear_ended(self, snapshot: JobSnapshot) -> None:
        if ended := self._follower.ended_of(snapshot.job):
            await self._collector.clear(snapshot, ended)
            self._starter.expect_room()
            self._host.wake()

    async def _end_stray(self, pod: Pod) -> None:
        await (self._collector.remove(pod) if pod.stage is Stage.ENDED else self._stop(pod))

    async def _stop(self, pod: Pod) -> None:
        if not pod.deleting and (body := await self._calls.stop(pod, if_unchanged=recall.is_stalled(pod))):
            self._watch.record(body)

    def _explain(self, snapshots: Mapping[JobRef, JobSnapshot]) -> None:
        waits, self.conditions = {}, {}
        for job, snapshot in snapshots.items():
            refusal = self._starter.refusal_of(snapshot) if snapshot.free_slots else None
            if cause := refusal or self._follower.setback_of(job):
                cause = waits[job] = cause._replace(message=snapshot.task.redact(cause.message))
                kind = setbacks.POOL_CONDITIONS.get(cause.reason, ConditionType.UNRUNNABLE_TASKS)
                if cause.reason is not Reason.SCHEDULING_GATED:
                    self.conditions.setdefault(kind, cause._replace(message=f"job {job.name}: {cause.message}"))
                if cause.reason is Reason.POD_NOT_STARTING and job not in self._waits:
                    # Someone may have deleted the ConfigMap with its files.
                    self._starter.with_files.discard(job)
        starting = Cause(Reason.POOL_BOOTING, f"pool {self._pool.name} is starting the job's pods")
        shown = {
            job: starting for job, snapshot in snapshots.items() if snapshot.submitted and not snapshot.has_started
        } | waits
        for job in shown.keys() | self._shown_waits:
            self._host.report(job, Waiting(shown.get(job)))
        self._waits = waits
        self._shown_waits = set(shown)

    def _set_alarm(self, seen: Observation) -> None:
        is_waiting = self._waits or self._follower.is_waiting or seen.spot_missing or self._problem
        wait = min(self._follower.until_next_timeout(), _LOOK_AGAIN if is_waiting else math.inf)
        if self._alarm:
            self._alarm.cancel()
        if math.isfinite(wait):
            self._alarm = asyncio.get_running_loop().call_later(max(wait, 0.05), self._host.wake)

    def _may_start(self, snapshot: JobSnapshot) -> bool:
        if self._starter.refusal_of(snapshot) or self._follower.new_pods_allowed(snapshot.job) == 0:
            return False
        return not recall.is_hopeless(snapshot, self._follower.stalled_of(snapshot.job))

    def plan(self, snapshots: Sequence[JobSnapshot], target: Target) -> list[Assignment]:
        pool, now = self._pool, self._context.clock.now()
        self._recalled = {}
        if pool.only_watches:
            return []
        if self._budget.resize(target.spot, target.dedicated):
            self._host.wake()
        patience = (
            pool.spec.spot.fallback_after if pool.spec.spot.fallback == "WhenShort" else self._context.pace.reaction
        )
        slices = self._budget.slices_in_order(_SPOT_RETRY_FACTOR * patience, now)
        assignments, by_job = [], {snapshot.job: snapshot for snapshot in snapshots}
        for assignment, bookings in place(() if self._problem else self._placeable(snapshots), slices, now):
            terms = terms_of(pool.spec, by_job[assignment.job].task)
            try_specs = {booking.index: self._try_spec(booking, terms, now) for booking in bookings}
            self._starter.try_specs.setdefault(assignment.job, {}).update(try_specs)
            assignments.append(assignment)
        spare = {each.number: each.free for each in slices if self._budget.open[each.number] == "Dedicated"}
        holds_all = self._budget.holds_all()
        for snapshot in self._follower.snapshots_with_pods():
            if stalled := self._follower.stalled_of(snapshot.job):
                terms = terms_of(pool.spec, snapshot.task)
                recalled = recall.to_recall(snapshot, stalled, terms, self._budget.open, holds_all)
                self._recalled[snapshot.job] = [*{*recalled, *recall.to_move_off_spot(stalled, spare, patience)}]
        return assignments

    def _placeable(self, snapshots: Sequence[JobSnapshot]) -> Iterator[JobSnapshot]:
        """A task waits until its earlier pod has gone, and in order so do those after it."""
        for snapshot in snapshots:
            if snapshot.free_slots and self._may_start(snapshot):
                if allowed := self._follower.new_pods_allowed(snapshot.job):
                    snapshot = snapshot._replace(free_slots=min(snapshot.free_slots, allowed))
                if not (leaving := snapshot.ready & self._follower.tasks_with_pods(snapshot.job)):
                    yield snapshot
                elif not snapshot.spec.in_order:
                    yield snapshot._replace(ready=snapshot.ready - leaving)

    def _try_spec(self, booking: Booking, terms: str, now: float) -> TrySpec:
        return TrySpec(
            pool=self._pool.name,
            job=booking.snapshot.job,
            task=booking.index,
            attempt=booking.attempt,
            request=booking.request,
            slice=booking.slice.number,
            capacity=self._budget.open[booking.slice.number],
            timeout=booking.snapshot.task.timeout,
            expected_seconds=round(booking.ends - now, 3) if math.isfinite(booking.ends) else None,
            terms=terms,
        )

    async def converge(
        self, snapshots: Sequence[JobSnapshot], assignments: Sequence[Assignment], target: Target
    ) -> Applied:
        """New pods go first, since the others' removal keeps no task waiting."""
        follower = self._follower
        timed_out = follower.timed_out()

        async def act(snapshot: JobSnapshot) -> None:
            if self._starter.try_specs.get(snapshot.job) and not (self._problem or snapshot.over):
                await self._starter.start(snapshot)
                if self._starter.refusal_of(snapshot):
                    self._host.wake()
            await run_concurrently(map(self._time_out, timed_out.get(snapshot.job, ())))
            await run_concurrently(map(self._stop, self._recalled.get(snapshot.job, ())))
            await self._clear_ended(snapshot)

        if self._starter.try_specs:
            await self._mark_storage()
        busy = {*self._starter.try_specs, *timed_out, *self._recalled}
        await self._host.carry_out((each for each in snapshots if each.job in busy or follower.ended_of(each.job)), act)
        return Applied(0 if self._pool.only_watches else min(target.nodes, len(self._budget.open)))

    async def _mark_storage(self) -> None:
        """The operator can write to a claim only through the bucket that it shows."""
        storage = self._pool.spec.storage
        if storage and storage.url and storage.credentials_secret:
            await self._storage_files.mark(partial(self._open_bucket, storage.address, storage.credentials_secret))
        else:
            self._storage_files.forget_marker()

    @contextlib.asynccontextmanager
    async def _open_bucket(self, address: StorageAddress, secret_name: str) -> AsyncIterator[Store]:
        async with open_store(address, await self._host.secret(secret_name), self._context.settings) as store:
            yield store

    async def _time_out(self, pod: Pod) -> None:
        await self._calls.mark_timed_out(pod)
        await self._stop(pod)

    async def read_log_tails(
        self, snapshot: JobSnapshot, tries: Sequence[EndedTry]
    ) -> Mapping[EndedTry, Sequence[bytes] | None]:
        return await self._collector.read_log_tails(snapshot.job, tries)

    async def withdraw(self, snapshot: JobSnapshot, erase: bool) -> bool:
        await self._watch.require_current()
        self._starter.try_specs.pop(snapshot.job, None)
        pods = [pod for pod in self._watch.of_pool(self._pool.name) if pod.try_spec.job == snapshot.job]
        await run_concurrently(self._stop(pod) for pod in pods if pod.stage is not Stage.ENDED)
        if ended := [pod for pod in pods if pod.stage is Stage.ENDED]:
            await self._collector.clear(snapshot, ended, erase)
        self._require_nodes(pods)
        if len(ended) < len(pods):
            return False
        await self._starter.end(snapshot)
        if erase:
            await self._collector.erase(snapshot.job)
        return True

    async def release(self) -> bool:
        await self._watch.require_current()
        return not self._watch.of_pool(self._pool.name)

    def logs(self, job: JobRef) -> str | None:
        return f"{LOGS}--namespace {job.namespace} --selector {names.JOB_UID_LABEL}={job.uid}"

    async def close(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._watch.listeners.pop(self._pool.name, None)
        self._watch.vanished.pop(self._pool.name, None)
        await self._context.accounts.leave(self._pool.uid)
