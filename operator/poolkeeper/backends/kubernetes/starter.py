"""Creates the pods of admitted tries."""

from collections.abc import Sequence
from datetime import datetime

from pyroaring import BitMap

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.backends import kube_api
from poolkeeper.backends.accounts import CALLS_AT_ONCE, run_concurrently
from poolkeeper.backends.kube_api import ApiError, Json, KubeApi
from poolkeeper.backends.kubernetes import wait_causes
from poolkeeper.backends.kubernetes.access import AccessChecker, Reference, references_of
from poolkeeper.backends.kubernetes.calls import PodCalls
from poolkeeper.backends.kubernetes.pod_body import files_map_name, pod_body, settings_digest_of, without_pool_metadata
from poolkeeper.backends.kubernetes.pods import has_our_labels, pods_path
from poolkeeper.backends.kubernetes.refusals import PodRefusal, Refusals
from poolkeeper.backends.kubernetes.try_spec import Capacity, TrySpec
from poolkeeper.backends.kubernetes.watch import PodWatch
from poolkeeper.backends.protocol import Host
from poolkeeper.backends.provider import Context
from poolkeeper.jobs import launcher
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef, JobSnapshot
from poolkeeper.jobs.task_events import Returned

# The most pods that one pass creates for one job, so that a pass stays short.
_PODS_PER_PASS = 128
# Kueue's finalizer or a sidecar keeps the last try's pod for a moment. After this many seconds, a condition says so.
_SLOW_TO_LEAVE = 60.0
# HTTP statuses that say nothing about the pod itself, so the call is made again later.
_TRANSIENT_STATUSES = (401, 408, 429)


class _NameInUse(Exception):
    """The pod of the task's previous try has the same name, and is still terminating."""


def _is_transient(refusal: ApiError) -> bool:
    return refusal.status >= 500 or refusal.status in _TRANSIENT_STATUSES


class Starter:
    """Creates a pod for each assigned try of one pool, and remembers which jobs' pods the cluster refuses."""

    def __init__(
        self, pool: Pool, host: Host, context: Context, api: KubeApi, watch: PodWatch, access: AccessChecker
    ) -> None:
        self._pool = pool
        self._host = host
        self._clock = context.clock
        self._api = api
        self._watch = watch
        self._access = access
        self._calls = PodCalls(api, pool.namespace)
        # Tries that are assigned, and whose pod is not known to exist, by job and task.
        self.try_specs: dict[JobRef, dict[int, TrySpec]] = {}
        self._refusals = Refusals()
        # The jobs whose files are in their ConfigMap.
        self.jobs_with_files: set[JobRef] = set()
        # The jobs whose pods the cluster admits only with a CPU limit.
        self._needs_cpu_limit: set[JobRef] = set()
        # What webhooks add to a job's pods because of the pool's labels and annotations, by settings digest and
        # capacity.
        self._injected: dict[JobRef, dict[tuple[str, Capacity], frozenset[Reference]]] = {}

    def refusal_of(self, snapshot: JobSnapshot) -> Cause | None:
        return self._refusals.cause_of(snapshot)

    def expect_free_quota(self) -> None:
        self._refusals.expect_free_quota(self._clock.steady())

    async def retest_refusals(self, snapshots: Sequence[JobSnapshot]) -> None:
        """Asks again about refused pods, with a dry run, which needs no place in the budget and no write to a job."""
        if not self._refusals:
            return
        waiting = {snapshot.job: snapshot for snapshot in snapshots if snapshot.free_slots}
        self._refusals.drop_outdated(waiting, self._pool.spec)
        due = self._refusals.due(self._clock.steady())
        await run_concurrently(self._retest(waiting[refusal.try_spec.job], refusal) for refusal in due[:CALLS_AT_ONCE])

    async def _retest(self, snapshot: JobSnapshot, refusal: PodRefusal) -> None:
        try:
            cause = await self._create(snapshot, refusal.try_spec, dry_run=True)
        except _NameInUse:
            cause = None
        self._refusals.record_test(snapshot, refusal, cause, self._clock.steady())

    async def start(self, snapshot: JobSnapshot) -> None:
        """Creates the job's pods. The first is sent alone, so that a job which is refused doesn't send hundreds."""
        await self._host.persist(snapshot.job)
        try_specs = list(self.try_specs.get(snapshot.job, {}).values())
        await run_concurrently(self._start_one(snapshot, try_spec) for try_spec in try_specs[:1])
        await run_concurrently(self._start_one(snapshot, try_spec) for try_spec in try_specs[1:_PODS_PER_PASS])
        if len(try_specs) > _PODS_PER_PASS:
            self._host.wake()

    async def _start_one(self, snapshot: JobSnapshot, try_spec: TrySpec) -> None:
        """Creates one pod, or returns its task to the job.

        The `TrySpec` is kept while the pod's name is in use, and after a call with no clear answer, since the pod may
        exist.
        """
        if snapshot.held or try_spec.terms != settings_digest_of(self._pool.spec, snapshot.task):
            await self._return_unless_created(try_spec)
        elif self.refusal_of(snapshot):
            self._host.report(snapshot.job, Returned(BitMap([try_spec.task])))
        else:
            try:
                cause = await self._create(snapshot, try_spec)
            except _NameInUse:
                return
            if cause:
                self._refusals.record(snapshot, try_spec, cause, self._clock.steady())
                self._host.report(snapshot.job, Returned(BitMap([try_spec.task])))
        self.try_specs.get(snapshot.job, {}).pop(try_spec.task, None)

    async def _return_unless_created(self, try_spec: TrySpec) -> None:
        """Returns the task to its job, unless an earlier call has created the pod.

        This is for a try that was admitted before its job was held, or before an edit, such as to the pool's storage.
        """
        if body := await kube_api.read_if_there(self._api, pods_path(self._pool.namespace, try_spec.pod_name)):
            self._watch.record(body)
        else:
            self._host.report(try_spec.job, Returned(BitMap([try_spec.task])))
        self._host.wake()

    async def _create(self, snapshot: JobSnapshot, try_spec: TrySpec, dry_run: bool = False) -> Cause | None:
        """Creates the try's pod. Returns the cause if the pod was refused, and otherwise None."""
        owner = kube_api.job_as_owner(snapshot.job.name, self._host.resource_uid(snapshot.job))
        # The bodies are built first, since the pool may be edited while the calls below are in flight.
        bodies = [
            pod_body(self._pool, snapshot, try_spec, owner, limit_cpu)
            for limit_cpu in self._cpu_limits_to_try(snapshot.job)
        ]
        try:
            await self._access.secret_values(snapshot.task)
            await self._provide_files(snapshot, owner)
            created = await self._send_with_fallback(try_spec, bodies, dry_run)
        except ApiError as refusal:
            if _is_transient(refusal):
                raise
            if refusal.status == kube_api.CONFLICT:
                return await self._adopt(try_spec)
            return wait_causes.of_refusal(snapshot.task.redact(refusal.said))
        except Problem as problem:
            if problem.cause.reason is Reason.KUBERNETES_UNAVAILABLE:
                raise
            return problem.cause
        if not dry_run:
            self._watch.record(created)
        return None

    def _cpu_limits_to_try(self, job: JobRef) -> tuple[bool, ...]:
        """Returns whether to set a CPU limit, for each pod body to try in turn.

        A limit throttles a task even while cores are idle, so by default a pod gets one only if the cluster insists.
        """
        assert self._pool.spec.kubernetes
        if (stated := self._pool.spec.kubernetes.limit_cpu) is not None:
            return (stated,)
        if job in self._needs_cpu_limit:
            return (True,)
        return (False, True)

    async def _send_with_fallback(self, try_spec: TrySpec, bodies: Sequence[Json], dry_run: bool) -> Json:
        """Sends the first body. A second is the same pod with a CPU limit, and is sent if the cluster asks for one."""
        try:
            return await self._send(try_spec, bodies[0], dry_run)
        except ApiError as refusal:
            if len(bodies) == 1 or not wait_causes.asks_for_cpu_limit(refusal.said):
                raise
        created = await self._send(try_spec, bodies[1], dry_run)
        self._needs_cpu_limit.add(try_spec.job)
        return created

    async def _send(self, try_spec: TrySpec, body: Json, dry_run: bool) -> Json:
        known = self._injected.setdefault(try_spec.job, {})
        key = (try_spec.terms, try_spec.capacity)
        if dry_run or key not in known:
            known[key] = await self._find_injected(body, try_spec.capacity)
        await self._access.require_injected(known[key])
        return await self._calls.create(body, dry_run)

    async def _find_injected(self, body: Json, capacity: Capacity) -> frozenset[Reference]:
        """Returns the Secrets and ServiceAccount that webhooks add because of the pool's labels and annotations.

        What every pod of the namespace gets is the cluster's choice and not the pool's, so it is left out.
        """
        plain = without_pool_metadata(body, capacity)
        if plain == body:
            return frozenset()
        added = references_of(await self._calls.create(body, dry_run=True)) - references_of(body)
        if not added:
            return added
        try:
            return added - references_of(await self._calls.create(plain, dry_run=True))
        except ApiError as refusal:
            if _is_transient(refusal):
                raise
            # A policy may require the pool's labels. With no plain pod to compare, all additions count as the pool's.
            return added

    async def _adopt(self, try_spec: TrySpec) -> Cause | None:
        """Handles a pod name that is already taken.

        The pod there is this try's, if the answer to a create was lost, or the previous try's, which is still
        terminating.
        """
        body = await kube_api.read_if_there(self._api, pods_path(self._pool.namespace, try_spec.pod_name))
        if body is None:
            raise _NameInUse
        self._watch.record(body)
        if pod := self._watch.by_name.get(try_spec.pod_name):
            if not has_our_labels(body):
                await self._calls.put_labels_back(pod)
            return None
        deadline = body["metadata"].get("deletionTimestamp")
        if deadline and self._clock.now() < datetime.fromisoformat(deadline).timestamp() + _SLOW_TO_LEAVE:
            raise _NameInUse
        advice = "if it stays, see what holds it with kubectl describe pod"
        return Cause(Reason.POD_REFUSED, f"an earlier pod {try_spec.pod_name} is still there; {advice}")

    async def _provide_files(self, snapshot: JobSnapshot, owner: Json) -> None:
        if snapshot.task.has_files and snapshot.job not in self.jobs_with_files:
            content = {"data": launcher.job_variables(snapshot.task, snapshot.job.uid)}
            await kube_api.write_config_map(
                self._api, self._pool.namespace, files_map_name(snapshot.job), owner, content
            )
            self.jobs_with_files.add(snapshot.job)

    async def end(self, snapshot: JobSnapshot) -> None:
        self.jobs_with_files.discard(snapshot.job)
        self._needs_cpu_limit.discard(snapshot.job)
        self._injected.pop(snapshot.job, None)
        if snapshot.task.has_files:
            await kube_api.delete_config_map(self._api, self._pool.namespace, files_map_name(snapshot.job))
