"""The Kubernetes backend admits tasks within the pool's budget, and gives each a pod until its result is recorded."""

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
from poolkeeper.backends.kubernetes import dedicated_slices, wait_causes
from poolkeeper.backends.kubernetes.access import AccessChecker
from poolkeeper.backends.kubernetes.budget import PodBudget
from poolkeeper.backends.kubernetes.calls import PodCalls
from poolkeeper.backends.kubernetes.collector import Collector
from poolkeeper.backends.kubernetes.follower import PodFollower
from poolkeeper.backends.kubernetes.pod_body import scratch_clash, settings_digest_of
from poolkeeper.backends.kubernetes.pods import Pod, Stage
from poolkeeper.backends.kubernetes.stalled import (
    has_given_up_on_spot,
    is_job_stuck,
    is_stalled,
    pods_to_move_off_spot,
    pods_to_take_back,
)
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
from poolkeeper.planning.placement import LimitedSlices, place
from poolkeeper.planning.slices import Booking, Slice
from poolkeeper.storage import Store, open_store

LOGS_COMMAND_PREFIX = "kubectl logs "
_DEFAULT_NODE = Resources(4000, UNLIMITED, 0)
# Seconds between passes while something can change through time alone, with no event from the watch.
_RECHECK_SECONDS = 1.0
# In a long wait, those seconds grow to this share of the time since a pod last changed, up to one poll.
_RECHECK_SHARE = 0.1
# During a shortage, spot is tried again after this many times as long as a try may wait for it.
_SPOT_RETRY_FACTOR = 3


def stated_node_size(spec: PoolSpec) -> Resources:
    return stated_node(spec, _DEFAULT_NODE)


class PodBackend:
    """Runs one pool's tasks as pods in the pool's namespace, one pod for each try."""

    def __init__(self, pool: Pool, host: Host, context: Context, api: KubeApi, watch: PodWatch) -> None:
        self._pool = pool
        self._host = host
        self._context = context
        self._watch = watch
        self.conditions: dict[ConditionType, Cause] = {}
        self._access = AccessChecker(pool, host, api, context.pace.poll)
        self._calls = PodCalls(api, pool.namespace)
        self._starter = Starter(pool, host, context, api, watch, self._access)
        self._collector = Collector(pool, host, api, watch, self._access)
        self._follower = PodFollower(pool, host, context.clock, watch, self._starter.try_specs)
        self._budget = PodBudget(pool, context.pace)
        # A PersistentVolumeClaim need not be a FUSE mount, even if a bucket is behind it.
        self._storage_files = StorageFiles(pool, host, context, write_if_missing, fallback_proof="")
        self._problem: Cause | None = None
        # Stalled pods that this pass deletes, so that their tasks can run elsewhere or later.
        self._to_take_back: dict[JobRef, list[Pod]] = {}
        # Why each job's pods were refused or not starting at the last pass.
        self._waits: dict[JobRef, Cause] = {}
        # The jobs that were last reported as waiting. Their cause is cleared when the wait ends.
        self._shown_waits: set[JobRef] = set()
        self._wake_timer: asyncio.TimerHandle | None = None
        self._pods_changed_at = context.clock.steady()
        watch.listeners[pool.name] = self._on_pods_changed
        status = pool.status
        dedicated = status.target_dedicated_nodes
        spot = min(status.target_nodes, pool.spec.node_limit - dedicated) if pool.spec.on_spot else 0
        self._budget.resize(spot, dedicated)

    def _on_pods_changed(self) -> None:
        self._pods_changed_at = self._context.clock.steady()
        self._host.wake()

    async def node_size(self) -> Resources:
        return stated_node_size(self._pool.spec)

    def check(self, task: TaskSpec) -> Sequence[Cause]:
        clash = scratch_clash(task)
        unsupported = {
            "a pod needs an image; set spec.image": not task.image,
            "env from secretManager needs a Google pool; use secretKeyRef": task.secret_paths,
            "a kubernetes pool mounts only scratch volumes; set its storage.persistentVolumeClaim": task.shared_volumes,
            clash: clash,
        }
        return [Cause(Reason.UNSUPPORTED_BY_BACKEND, message) for message, applies in unsupported.items() if applies]

    async def active_jobs(self) -> Collection[str]:
        """Returns no jobs, since `observe` ends every pod that no ledger knows."""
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
        self._raise_if_node_lost(running)
        with_pods = [(RunId.of(pod.try_spec.job), [pod.try_spec.task]) for pod in pods]
        with_output = await self._collector.kept_tasks(job)
        return RunHistory(tasks_by_run([*with_pods, *with_output]), is_ending=bool(running))

    def _raise_if_node_lost(self, pods: Sequence[Pod]) -> None:
        """A pod on a lost node may still be running, so it must not count as stopped."""
        now = self._context.clock.now()
        if lost := next((pod for pod in pods if wait_causes.is_lost(pod, now)), None):
            raise Problem(*wait_causes.node_lost(lost))

    async def observe(self, snapshots: Sequence[JobSnapshot]) -> Observation:
        await self._watch.require_current()
        follower = self._follower
        self._problem = await self._access.pool_problem()
        follower.sync(self._host.snapshots())
        await self._host.follow(filter(self._has_retry_waiting, follower.snapshots_with_pods()), self._clear_ended)
        await run_concurrently(map(self._end_orphan, follower.orphans))
        await self._starter.retest_refusals(list(self._host.snapshots()))
        current = {snapshot.job: snapshot for snapshot in self._host.snapshots()}
        self._collector.keep_only(current)
        self._budget.book(follower.booked_tries(current), current, self._context.clock.now())
        self._report_waits(current)
        self._pool.status.pods = follower.counts()
        self._pool.status.copy_image = self._context.settings.copy_image if self._pool.spec.storage else None
        observation = self._budget.observe(filter(self._may_start, current.values()))
        observation.problem = self._problem
        self._set_wake_timer(observation)
        return observation

    def _has_retry_waiting(self, snapshot: JobSnapshot) -> bool:
        """A retry has the name of the ended pod, so that pod must be removed at once.

        Other ended pods wait for the save that the next assignments need anyway.
        """
        return any(pod.try_spec.task in snapshot.ready for pod in self._follower.ended_of(snapshot.job))

    async def _clear_ended(self, snapshot: JobSnapshot) -> None:
        if ended := self._follower.ended_of(snapshot.job):
            await self._collector.clear(snapshot, ended)
            self._starter.expect_free_quota()
            self._host.wake()

    async def _end_orphan(self, pod: Pod) -> None:
        if pod.stage is Stage.ENDED:
            await self._collector.remove(pod)
        else:
            await self._stop(pod)

    async def _stop(self, pod: Pod) -> None:
        if pod.deleting:
            return
        if body := await self._calls.stop(pod, if_unchanged=is_stalled(pod)):
            self._watch.record(body)

    def _report_waits(self, snapshots: Mapping[JobRef, JobSnapshot]) -> None:
        """Tells each job why it waits, and sets the pool's conditions from those causes."""
        waits = {}
        self.conditions = {}
        for job, snapshot in snapshots.items():
            cause = self._wait_cause(snapshot)
            if not cause:
                continue
            waits[job] = cause
            if cause.reason is not Reason.SCHEDULING_GATED:
                condition = wait_causes.POOL_CONDITIONS.get(cause.reason, ConditionType.UNRUNNABLE_TASKS)
                self.conditions.setdefault(condition, cause._replace(message=f"job {job.name}: {cause.message}"))
            if cause.reason is Reason.POD_NOT_STARTING and job not in self._waits:
                # Someone may have deleted the ConfigMap with the job's files, so the next pod writes it again.
                self._starter.jobs_with_files.discard(job)
        starting = Cause(Reason.POOL_BOOTING, f"pool {self._pool.name} is starting the job's pods")
        shown = {
            job: starting for job, snapshot in snapshots.items() if snapshot.submitted and not snapshot.has_started
        }
        shown |= waits
        for job in shown.keys() | self._shown_waits:
            self._host.report(job, Waiting(shown.get(job)))
        self._waits = waits
        self._shown_waits = set(shown)

    def _wait_cause(self, snapshot: JobSnapshot) -> Cause | None:
        """Returns why the job's pods are refused or don't start, with the job's secrets masked."""
        refusal = self._starter.refusal_of(snapshot) if snapshot.free_slots else None
        cause = refusal or self._follower.wait_cause_of(snapshot.job)
        if not cause:
            return None
        return cause._replace(message=snapshot.task.redact(cause.message))

    def _set_wake_timer(self, observation: Observation) -> None:
        is_waiting = self._waits or self._follower.is_waiting or observation.spot_missing or self._problem
        wait = self._follower.until_next_timeout()
        if is_waiting:
            quiet_for = self._context.clock.steady() - self._pods_changed_at
            wait = min(wait, max(_RECHECK_SECONDS, min(_RECHECK_SHARE * quiet_for, self._context.pace.poll)))
        if self._wake_timer:
            self._wake_timer.cancel()
        if math.isfinite(wait):
            self._wake_timer = asyncio.get_running_loop().call_later(max(wait, 0.05), self._host.wake)

    def _may_start(self, snapshot: JobSnapshot) -> bool:
        if self._starter.refusal_of(snapshot) or self._follower.new_pods_allowed(snapshot.job) == 0:
            return False
        return not is_job_stuck(snapshot, self._follower.stalled_of(snapshot.job))

    def plan(self, snapshots: Sequence[JobSnapshot], target: Target) -> list[Assignment]:
        pool = self._pool
        now = self._context.clock.now()
        self._to_take_back = {}
        if pool.only_watches:
            return []
        if self._budget.resize(target.spot, target.dedicated):
            self._host.wake()
        spot_wait = self._longest_spot_wait()
        slices = self._budget.slices_in_order(_SPOT_RETRY_FACTOR * spot_wait, now)
        assignments = []
        by_job = {snapshot.job: snapshot for snapshot in snapshots}
        placeable = () if self._problem else self._placeable(snapshots)
        limits = self._dedicated_limits(snapshots, slices, spot_wait)
        for assignment, bookings in place(placeable, slices, now, limits):
            settings_digest = settings_digest_of(pool.spec, by_job[assignment.job].task)
            try_specs = {booking.index: self._try_spec(booking, settings_digest, now) for booking in bookings}
            self._starter.try_specs.setdefault(assignment.job, {}).update(try_specs)
            assignments.append(assignment)
        self._choose_pods_to_take_back(slices, spot_wait, limits.tasks_left if limits else {})
        return assignments

    def _dedicated_limits(
        self, snapshots: Sequence[JobSnapshot], slices: Sequence[Slice], spot_wait: float
    ) -> LimitedSlices | None:
        spec = self._pool.spec
        dedicated = {slice_ for slice_ in slices if self._budget.open[slice_.number] == "Dedicated"}
        if not (spec.on_spot and dedicated):
            return None
        with_pods = self._follower.snapshots_with_pods()
        leaving_spot = {snapshot.job for snapshot in with_pods if self._is_leaving_spot(snapshot, spot_wait)}
        allowed = dedicated_slices.allowed_pods(spec, snapshots, self._budget.dedicated_tries(), leaving_spot)
        return LimitedSlices(dedicated, allowed)

    def _is_leaving_spot(self, snapshot: JobSnapshot, spot_wait: float) -> bool:
        has_given_up = any(has_given_up_on_spot(pod, spot_wait) for pod in self._follower.stalled_of(snapshot.job))
        return self._may_start(snapshot) and (has_given_up or self._follower.is_deleting_unscheduled_pod(snapshot.job))

    def _longest_spot_wait(self) -> float:
        """Returns the seconds that a spot pod may wait for a node before it moves to a dedicated slice."""
        spot = self._pool.spec.spot
        if spot.fallback == "WhenShort":
            return spot.fallback_after
        return max(self._context.pace.reaction, self._budget.shortage.usual_wait)

    def _choose_pods_to_take_back(
        self, slices: Sequence[Slice], spot_wait: float, may_move: Mapping[JobRef, float]
    ) -> None:
        open_slices = self._budget.open
        free_dedicated = {slice_.number: slice_.free for slice_ in slices if open_slices[slice_.number] == "Dedicated"}
        holds_all = self._budget.holds_all()
        for snapshot in self._follower.snapshots_with_pods():
            if stalled := self._follower.stalled_of(snapshot.job):
                settings_digest = settings_digest_of(self._pool.spec, snapshot.task)
                unwanted = pods_to_take_back(snapshot, stalled, settings_digest, open_slices, holds_all)
                moving = pods_to_move_off_spot(stalled, free_dedicated, spot_wait, may_move.get(snapshot.job, 0))
                self._to_take_back[snapshot.job] = list({*unwanted, *moving})

    def _placeable(self, snapshots: Sequence[JobSnapshot]) -> Iterator[JobSnapshot]:
        """Yields the snapshots of jobs that may get pods, cut down to the tasks that can start now.

        A task waits until its earlier pod has gone. In a job that runs in order, the other tasks wait with it.
        """
        for snapshot in snapshots:
            if not (snapshot.free_slots and self._may_start(snapshot)):
                continue
            if allowed := self._follower.new_pods_allowed(snapshot.job):
                snapshot = snapshot._replace(free_slots=min(snapshot.free_slots, allowed))
            with_old_pod = snapshot.ready & self._follower.tasks_with_pods(snapshot.job)
            if not with_old_pod:
                yield snapshot
            elif not snapshot.spec.in_order:
                yield snapshot._replace(ready=snapshot.ready - with_old_pod)

    def _try_spec(self, booking: Booking, settings_digest: str, now: float) -> TrySpec:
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
            terms=settings_digest,
        )

    async def converge(
        self, snapshots: Sequence[JobSnapshot], assignments: Sequence[Assignment], target: Target
    ) -> Applied:
        """Creates a job's new pods before it stops or removes others, since no task waits for those removals."""
        follower = self._follower
        timed_out = follower.timed_out()
        cancelled = {snapshot.job: pods for snapshot in snapshots if (pods := follower.cancelled_of(snapshot))}

        async def act(snapshot: JobSnapshot) -> None:
            if self._starter.try_specs.get(snapshot.job) and not (self._problem or snapshot.over):
                await self._starter.start(snapshot)
                if self._starter.refusal_of(snapshot):
                    self._host.wake()
            await run_concurrently(map(self._time_out, timed_out.get(snapshot.job, ())))
            await run_concurrently(map(self._stop, self._to_take_back.get(snapshot.job, ())))
            await run_concurrently(map(self._stop, cancelled.get(snapshot.job, ())))
            await self._clear_ended(snapshot)

        if self._starter.try_specs:
            await self._mark_storage()
        busy = {*self._starter.try_specs, *timed_out, *cancelled, *self._to_take_back}
        with_work = (snapshot for snapshot in snapshots if snapshot.job in busy or follower.ended_of(snapshot.job))
        await self._host.carry_out(with_work, act)
        if self._pool.only_watches:
            return Applied(0)
        return Applied(min(target.nodes, len(self._budget.open)))

    async def _mark_storage(self) -> None:
        """The operator can write the marker to a PersistentVolumeClaim only through the bucket behind that claim."""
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
        self._raise_if_node_lost(pods)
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
        return f"{LOGS_COMMAND_PREFIX}--namespace {job.namespace} --selector {names.JOB_UID_LABEL}={job.uid}"

    async def close(self) -> None:
        if self._wake_timer:
            self._wake_timer.cancel()
        self._watch.listeners.pop(self._pool.name, None)
        self._watch.vanished.pop(self._pool.name, None)
        await self._context.accounts.leave(self._pool.uid)
