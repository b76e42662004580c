"""Reconciles jobs: their ledgers, inputs, finalizers, completion and deletion. Pools' loops own only capacity."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.backends.provider import Context
from poolkeeper.backends.registry import Providers
from poolkeeper.controller import inputs, reruns, upstream_rows
from poolkeeper.controller.dependencies import Dependencies
from poolkeeper.controller.job_work_queue import JobWorkQueue
from poolkeeper.controller.not_found import not_found
from poolkeeper.controller.pool_queue import PoolQueue
from poolkeeper.controller.readiness import cleanup_blocked
from poolkeeper.controller.sharing import Sharing
from poolkeeper.controller.source_watch import SourceWatch
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.uid_registry import UidRegistry
from poolkeeper.jobs.job import Job

log = logging.getLogger(__name__)

# The table reconciles this many jobs before it yields to the event loop.
_JOBS_PER_BATCH = 200
_LEDGER_CHECK_SPACING = 5.0
_DELETE_SPACING = 1.0
_READ_LEDGER = "read the ledger"
_FATAL_INPUTS = (Reason.INVALID_SPEC, Reason.INVALID_ITEMS, Reason.INVALID_ENV, Reason.INVALID_FILES)


class JobTable:
    """Owns every job, and reconciles each job that is touched. It also keeps each pool's queue of jobs."""

    def __init__(self, context: Context, providers: Providers, uids: UidRegistry, sharing: Sharing) -> None:
        self._sharing = sharing
        self._context = context
        self._clock = context.clock
        self._providers = providers
        self._uids = uids
        self._work_queue = JobWorkQueue(context.clock, self.touch)
        self._sources = SourceWatch()
        self.dependencies = Dependencies(self.touch)
        self._pool_queues: dict[tuple[str, str], PoolQueue] = {}
        # The names of the pools that exist, by namespace.
        self._pool_names: dict[str, set[str]] = {}
        # The jobs to reconcile, as an ordered set.
        self._touched: dict[TrackedJob, None] = {}
        self._next_batch: asyncio.Handle | None = None
        self._started = False

    def start(self) -> None:
        self._started = True
        self._reconcile_batch()

    async def stop(self) -> None:
        self._started = False
        await asyncio.gather(self._work_queue.stop(), self._sources.stop())

    async def loaded(self) -> None:
        """Returns once the ledger of each job that is known by now has been read, or has failed to be read."""
        for _ in range(math.ceil(len(self._touched) / _JOBS_PER_BATCH)):
            await asyncio.sleep(0)
        await self._work_queue.finished(_READ_LEDGER)

    def pool_queue(self, namespace: str, pool_name: str) -> PoolQueue:
        if (namespace, pool_name) not in self._pool_queues:
            self._pool_queues[namespace, pool_name] = PoolQueue(pool_name, self._no_pool(namespace, pool_name))
        return self._pool_queues[namespace, pool_name]

    def _pool_queues_of(self, tracked: TrackedJob) -> list[PoolQueue]:
        return [self.pool_queue(tracked.ref.namespace, name) for name in tracked.pool_names]

    def wake_pool(self, namespace: str, pool_name: str) -> None:
        if (pool_queue := self._pool_queues.get((namespace, pool_name))) and pool_queue.wake:
            pool_queue.wake()

    def _no_pool(self, namespace: str, pool_name: str) -> Cause:
        known = self._pool_names.get(namespace, ())
        suggestions = () if pool_name in known else known
        return Cause(Reason.POOL_NOT_FOUND, not_found(names.POOL_KIND, pool_name, suggestions))

    def record_pool(self, namespace: str, name: str, exists: bool) -> None:
        """Record that a pool has come or gone. Jobs whose pool is missing are told which pools exist."""
        known = self._pool_names.setdefault(namespace, set())
        if exists:
            known.add(name)
        else:
            known.discard(name)
        if not known:
            del self._pool_names[namespace]
        for (queue_namespace, pool_name), pool_queue in self._pool_queues.items():
            if queue_namespace == namespace and pool_name not in known:
                pool_queue.no_pool = self._no_pool(namespace, pool_name)
                for job in pool_queue.live:
                    self.touch(pool_queue.all[job.ref.uid])

    def on_change(self, tracked: TrackedJob) -> None:
        """Call this for a job that is new, edited or deleted."""
        self.dependencies.add(tracked)
        self.touch(tracked)

    def on_quota_change(self, namespace: str) -> None:
        """Match the namespace's jobs against its quotas at once, so that no pass goes by limits that have changed."""
        sharing = self._sharing.of(namespace)
        queues = (queue for (queue_namespace, _), queue in self._pool_queues.items() if queue_namespace == namespace)
        for tracked in dict.fromkeys(tracked for queue in queues for tracked in queue.all.values()):
            if job := tracked.job:
                sharing.match(tracked, job)
                sharing.admit(tracked, job)
                if not job.finished:
                    self.touch(tracked)

    def drop_if_unused(self, namespace: str, pool_name: str) -> None:
        pool_queue = self.pool_queue(namespace, pool_name)
        if not pool_queue.all and pool_queue.wake is None:
            del self._pool_queues[namespace, pool_name]

    def set_unavailable(self, pool_queue: PoolQueue, cause: Cause | None) -> None:
        """Record why the pool has no backend that could end or erase jobs, or None if it has one."""
        if cause != pool_queue.unavailable:
            pool_queue.unavailable = cause
            for tracked in pool_queue.all.values():
                if cause and (tracked.leaving or (tracked.job and not tracked.job.finished)):
                    self.touch(tracked)

    def withdrawn(self, tracked: TrackedJob, job: Job, pool_queue: PoolQueue, erased: bool) -> None:
        """Record that nothing of the job runs in that pool any more."""
        if pool_queue.all.get(job.ref.uid) is not tracked:
            return
        if tracked.leaving and erased:
            job.pool_states[pool_queue.name].is_erased = True
            pool_queue.to_erase.pop(job.ref.uid, None)
        elif job.over and not job.finished:
            job.pool_states[pool_queue.name].is_withdrawn = True
            self._finish_if_withdrawn(tracked, job, self._pool_queues_of(tracked))
        self.touch(tracked)

    def _finish_if_withdrawn(self, tracked: TrackedJob, job: Job, pool_queues: Sequence[PoolQueue]) -> None:
        def holds_nothing(pool_queue: PoolQueue) -> bool:
            share = job.share_in(pool_queue.name)
            if not share or job.pool_states[pool_queue.name].is_withdrawn:
                return True
            return bool(pool_queue.unavailable and not share.submitted)

        if job.over and all(map(holds_nothing, pool_queues)):
            job.finish(self._clock.now())
            tracked.record_run(job)
            if not job.finished:
                self.touch(tracked)
            for pool_queue in pool_queues:
                pool_queue.put(tracked, job)

    def touch(self, tracked: TrackedJob) -> None:
        """Queue the job to be reconciled soon."""
        self._touched[tracked] = None
        if self._started and self._next_batch is None:
            self._next_batch = asyncio.get_running_loop().call_soon(self._reconcile_batch)

    def _reconcile_batch(self) -> None:
        self._next_batch = None
        if not self._started:
            return
        for _ in range(min(len(self._touched), _JOBS_PER_BATCH)):
            tracked = next(iter(self._touched))
            del self._touched[tracked]
            try:
                self._reconcile(tracked)
            except Exception:
                log.exception("the job can't be handled", extra={"object": str(tracked.ref)})
        if self._touched and self._started and self._next_batch is None:
            self._next_batch = asyncio.get_running_loop().call_soon(self._reconcile_batch)

    def _reconcile(self, tracked: TrackedJob) -> None:
        """Take the job's next step, whatever the reason that it was touched."""
        pool_queues = self._pool_queues_of(tracked)
        self.dependencies.update_dependents(tracked)
        if tracked.gone and not (tracked.needs_cleanup and tracked.job):
            self._remove(tracked, pool_queues)
            return
        if (wait := tracked.status_due - self._clock.steady()) > 0 and not tracked.leaving:
            self._work_queue.requeue_after(tracked, wait)
        elif job := tracked.job or self._load(tracked):
            self._advance(tracked, job, pool_queues)
        else:
            tracked.report()
            if tracked.deleting and (tracked.given_up or not tracked.needs_cleanup):
                self._work_queue.start(tracked, "remove the finalizer", partial(self._remove_finalizer, tracked))
            elif tracked.deleting and tracked.problem:
                tracked.set_error_condition(ConditionType.CLEANUP_BLOCKED, cleanup_blocked(tracked.problem))
        self.dependencies.update_dependents(tracked)
        for pool_queue in pool_queues:
            self.drop_if_unused(tracked.ref.namespace, pool_queue.name)

    def _load(self, tracked: TrackedJob) -> Job | None:
        spec = tracked.spec
        if spec is None:
            tracked.problem = tracked.spec_error
        elif tracked.store.config_map is None:
            try:
                tracked.load_inline(spec)
            except Problem as problem:
                tracked.problem = problem.cause
        elif not (tracked.deleting and tracked.given_up):
            load = partial(_recording_problem, tracked, partial(tracked.load, spec))
            self._work_queue.start(tracked, _READ_LEDGER, load)
        return tracked.job

    def _advance(self, tracked: TrackedJob, job: Job, pool_queues: Sequence[PoolQueue]) -> None:
        if self._uids.by_uid.get(job.ref.uid) is not tracked:
            self._take_ownership(tracked, job)
        tracked.needs_cleanup |= bool(job.ledger.shares)
        sharing = self._sharing.of(tracked.ref.namespace)
        sharing.match(tracked, job)
        tracked.apply_edits(job)
        self.dependencies.follow(tracked, job)
        sharing.admit(tracked, job)
        if not tracked.leaving:
            self._sync_with_dependencies(tracked, job)
        if tracked.leaving:
            job.mark_deleting()
        elif not job.finished:
            self._prepare(tracked, job, pool_queues)
        elif job.wants_rerun and (options := job.spec.current_rerun_options):
            self._work_queue.start(tracked, "rerun", partial(reruns.rerun_with_options, tracked, job, options))
        self._sources.record(tracked, job)
        for pool_queue in pool_queues:
            pool_queue.put(tracked, job)
        if tracked.leaving:
            self._finalize(tracked, job, pool_queues)
        else:
            self._maintain(tracked, job, pool_queues)
        for pool_queue in pool_queues:
            if pool_queue.wake is None:
                tracked.record_wait(pool_queue.name, pool_queue.no_pool, is_usable=False)
            elif not job.finished:
                pool_queue.wake()
        if job.finished or not any(pool_queue.wake for pool_queue in pool_queues):
            tracked.report()

    def _take_ownership(self, tracked: TrackedJob, job: Job) -> None:
        if not self._uids.take(job.ref.uid, tracked):
            job.branch_off(tracked.ref.uid)
            tracked.logs = {}
            self._uids.take(job.ref.uid, tracked)
            tracked.event(Cause(Reason.RESTORED, "the original job still exists, so this copy runs by itself"), True)
        elif job.ref.uid != tracked.ref.uid and "originalUid" not in tracked.stored:
            tracked.event(Cause(Reason.RESTORED, f"took back the work of job {job.ref.uid}"), warning=False)
        if job.ref.uid != tracked.ref.uid:
            job.record_restore()
        tracked.original_uid = job.ref.uid

    def _sync_with_dependencies(self, tracked: TrackedJob, job: Job) -> None:
        """Keep the job in step with its upstream and downstream jobs.

        The work queue makes one call at a time for a job, so these calls are started before the job's others.
        """
        if job.spec.after and (position := self.dependencies.next_to_pair(tracked, job)) is not None:
            upstream = self.dependencies.upstream_jobs(tracked)[position]
            pair = partial(_recording_problem, tracked, partial(upstream_rows.pair, tracked, job, position, upstream))
            self._work_queue.start(tracked, "compare the rows", pair)
        elif tracked.downstream_lags and self.dependencies.has_dependents(tracked):
            self._work_queue.start(tracked, "save the later jobs", partial(self.dependencies.save_downstream, tracked))
            return
        if tracked.downstream_lags and (tracked.problem or not self.dependencies.has_dependents(tracked)):
            tracked.downstream_lags = False
            tracked.apply_edits(job)

    def _prepare(self, tracked: TrackedJob, job: Job, pool_queues: Sequence[PoolQueue]) -> None:
        if job.task.inputs is None and (job.unread or not job.over) and not tracked.spec_error:
            if inputs.are_slow_to_read(job):
                upstreams = self.dependencies.upstream_jobs(tracked)
                read = partial(_read_inputs, tracked, job, upstreams, self._clock.now())
                self._work_queue.start(tracked, "read the inputs", partial(_recording_problem, tracked, read))
            else:
                tracked.problem = None
                try:
                    job.set_inputs(inputs.inline_inputs(job, self._clock.now()))
                except Problem as problem:
                    job.stop(problem.cause)
        self._finish_if_withdrawn(tracked, job, pool_queues)

    def _maintain(self, tracked: TrackedJob, job: Job, pool_queues: Sequence[PoolQueue]) -> None:
        """For a job that is staying: restore its finalizer, apply its TTL, and check its ledger's ConfigMap."""
        if tracked.needs_cleanup and not tracked.has_finalizer:
            self._work_queue.start(tracked, "put the finalizer back", tracked.add_finalizer)
        if (expires := tracked.expires) is not None:
            now = self._clock.now()
            if expires > now:
                self._work_queue.requeue_after(tracked, expires - now)
            elif any(pool_queue.may_hold_lost_work(job.ref.uid, now) for pool_queue in pool_queues):
                # A job from an old backup has often expired. If it went now, a rerun that was lost would run on.
                self._work_queue.requeue_after(tracked, self._context.pace.poll)
            else:
                self._work_queue.start(tracked, "delete", partial(self._delete, tracked), _DELETE_SPACING)
        spacing = tracked.spacing_of_checks(_LEDGER_CHECK_SPACING)
        if tracked.store.config_map and math.isfinite(spacing):
            call_name = "check the ledger" if spacing == _LEDGER_CHECK_SPACING else "check the ended job's ledger"
            self._work_queue.start(tracked, call_name, tracked.repair_ledger, spacing)

    async def _delete(self, tracked: TrackedJob) -> None:
        await tracked.save()
        await self.dependencies.save_dependents(tracked)
        await tracked.cluster.delete(tracked.ref, tracked.generation)

    def _finalize(self, tracked: TrackedJob, job: Job, pool_queues: Sequence[PoolQueue]) -> None:
        tracked.record_cleanup_began()
        erasing = False
        stranded = None
        for pool_queue in pool_queues:
            if _is_done_with(tracked, job, pool_queue):
                pool_queue.to_erase.pop(job.ref.uid, None)
            elif pool_queue.unavailable:
                if not stranded and job.held_in(pool_queue.name) and not tracked.gone:
                    stranded = pool_queue.unavailable
            else:
                pool_queue.to_erase[job.ref.uid] = tracked
                erasing = True
                self.wake_pool(tracked.ref.namespace, pool_queue.name)
        if not erasing:
            self._work_queue.start(tracked, "remove the finalizer", partial(self._remove_finalizer, tracked, stranded))
        elif tracked.gone or tracked.abandoned:
            # Nothing else tells the table when it is time to give up.
            self._work_queue.requeue_after(tracked, 60)

    async def _remove_finalizer(self, tracked: TrackedJob, stranded: Cause | None = None) -> None:
        """`stranded` is set if the job has tasks in a pool that can't end them, and says why."""
        has_erased = False
        if tracked.needs_cleanup and tracked.job:
            try:
                erased = [
                    await provider.erase_kept(tracked.original_uid, self._context)
                    for provider in self._providers.values()
                ]
                has_erased = any(erased)
            except Problem as problem:
                stranded = None if tracked.abandoned or tracked.is_overdue else problem.cause
        if stranded and not has_erased:
            tracked.problem = stranded
            tracked.set_error_condition(ConditionType.CLEANUP_BLOCKED, cleanup_blocked(stranded))
            raise Problem(stranded.reason, stranded.message)
        await self.dependencies.save_dependents(tracked)
        await self._sharing.of(tracked.ref.namespace).meter.save_job(tracked.original_uid)
        was_in_cluster = not tracked.gone
        await tracked.remove_finalizer()
        if was_in_cluster:
            await tracked.delete_config_maps()

    def _remove(self, tracked: TrackedJob, pool_queues: Sequence[PoolQueue]) -> None:
        if job := tracked.job:
            self._uids.release(job.ref.uid, tracked)
            self._sharing.of(tracked.ref.namespace).remove(job)
            for pool_queue in pool_queues:
                pool_queue.remove(tracked, job)
                if pool_queue.wake and (not job.finished or job.pool_states[pool_queue.name].is_erased):
                    pool_queue.wake()
        self._work_queue.forget(tracked)
        self._sources.forget(tracked)
        self.dependencies.remove(tracked)
        for pool_queue in pool_queues:
            self.drop_if_unused(tracked.ref.namespace, pool_queue.name)


def _is_done_with(tracked: TrackedJob, job: Job, pool_queue: PoolQueue) -> bool:
    """Whether a deleted job has nothing left to erase in the pool, or its clean-up there is given up."""
    is_abandoned_here = pool_queue.name in tracked.abandoned_in or (tracked.abandoned and pool_queue.unavailable)
    if tracked.is_overdue or is_abandoned_here:
        return True
    return job.pool_states[pool_queue.name].is_erased or not job.share_in(pool_queue.name)


async def _recording_problem(tracked: TrackedJob, step: Callable[[], Awaitable[None]]) -> None:
    try:
        await step()
    except Problem as problem:
        tracked.problem = problem.cause
        raise
    tracked.problem = None


async def _read_inputs(tracked: TrackedJob, job: Job, upstreams: Sequence[Job | None], now: float) -> None:
    try:
        await upstream_rows.pin_first_sheet(tracked, job, upstreams)
        read = await inputs.read_inputs(tracked.cluster, tracked.ref, job, now)
    except Problem as problem:
        if problem.cause.reason not in _FATAL_INPUTS:
            raise
        job.stop(problem.cause)
    else:
        job.set_inputs(None if job.finished else read)
