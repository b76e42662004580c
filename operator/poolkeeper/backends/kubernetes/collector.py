"""Keeps the output of pods that have ended, and removes the pods once their results are saved."""

import contextlib
from collections.abc import Mapping, Sequence

from poolkeeper.api.conditions import Problem
from poolkeeper.backends.accounts import run_concurrently
from poolkeeper.backends.history import RunId
from poolkeeper.backends.kube_api import ApiError, KubeApi, job_as_owner
from poolkeeper.backends.kubernetes import kept_output
from poolkeeper.backends.kubernetes.access import AccessChecker
from poolkeeper.backends.kubernetes.calls import GRACE, PodCalls
from poolkeeper.backends.kubernetes.kept_output import KeptOutput
from poolkeeper.backends.kubernetes.output import read_log
from poolkeeper.backends.kubernetes.pods import Pod
from poolkeeper.backends.kubernetes.results import result_of
from poolkeeper.backends.kubernetes.try_spec import pod_name
from poolkeeper.backends.kubernetes.watch import PodWatch
from poolkeeper.backends.output import TryAddress
from poolkeeper.backends.protocol import Host
from poolkeeper.jobs.exit_codes import had_nothing_to_publish
from poolkeeper.jobs.log_tails import LOG_TAIL_BYTES, secret_parts
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef, JobSnapshot
from poolkeeper.jobs.task import TaskSpec
from poolkeeper.jobs.task_events import Ended, EndedTry, Outcome

_LONGEST_LOG = 2**24
# How many log tails a job has in memory for failures, and as many for other tries. That is more than its status and
# records ever ask for.
_LOG_TAILS_IN_MEMORY = 64


class Collector:
    """Reads the logs of one pool's ended pods, keeps their tails, and then removes the pods."""

    def __init__(self, pool: Pool, host: Host, api: KubeApi, watch: PodWatch, access: AccessChecker) -> None:
        self._pool = pool
        self._host = host
        self._api = api
        self._watch = watch
        self._access = access
        self._calls = PodCalls(api, pool.namespace)
        self._kept: dict[JobRef, KeptOutput] = {}
        # The log tails of the latest tries, by job and whether they failed, and then by task and try.
        self._log_tails: dict[tuple[JobRef, bool], dict[tuple[int, int], bytes]] = {}

    async def clear(self, snapshot: JobSnapshot, pods: Sequence[Pod], erase: bool = False) -> None:
        """Removes ended pods whose results have been reported.

        Unless the job is being erased, the pods' output and the job are saved first.
        """
        if not erase:
            await self._keep_output(snapshot, [pod for pod in pods if pod.started and pod.exit])
            await self._host.persist(snapshot.job)
        await run_concurrently(map(self.remove, pods))

    async def remove(self, pod: Pod) -> None:
        # A pod that ended while it was being deleted gets no grace, or it would wait for its kubelet, which may have
        # gone.
        await self._calls.remove(pod.name, pod.uid, 0 if pod.deleting else GRACE)
        self._watch.forget(pod)

    async def _keep_output(self, snapshot: JobSnapshot, pods: Sequence[Pod]) -> None:
        if not pods or snapshot.task.inputs is None:
            return
        secrets = snapshot.task.inputs.secrets
        with contextlib.suppress(Problem):
            # A Secret may have been rotated since the job read it.
            secrets += await self._access.secret_values(snapshot.task)
        found: dict[bool, dict[TryAddress, bytes]] = {False: {}, True: {}}

        async def read(pod: Pod) -> None:
            # Output is an extra, and a kubelet that doesn't answer must not hold up the job.
            with contextlib.suppress(Problem):
                limits = {"tailLines": str(kept_output.MOST_LINES + 1), "limitBytes": str(_LONGEST_LOG)}
                log = await read_log(self._api, self._pool.namespace, pod.name, **limits)
                failed = _has_failed(pod, snapshot.task)
                address = TryAddress(snapshot.job, pod.try_spec.task, pod.try_spec.attempt)
                found[failed][address] = kept_output.log_tail_of(log, secret_parts(secrets))

        await run_concurrently(map(read, pods))
        for failed, log_tails in found.items():
            if log_tails:
                self._remember(snapshot.job, failed, log_tails)
                await self._store(snapshot.job, failed, log_tails)

    def _remember(self, job: JobRef, failed: bool, log_tails: Mapping[TryAddress, bytes]) -> None:
        latest = self._log_tails.setdefault((job, failed), {})
        for address, log_tail in log_tails.items():
            latest[address.task, address.attempt] = _without_timestamps(log_tail)
        while len(latest) > _LOG_TAILS_IN_MEMORY:
            del latest[next(iter(latest))]

    async def _store(self, job: JobRef, failed: bool, log_tails: Mapping[TryAddress, bytes]) -> None:
        if self._pool.spec.show_failed_output is not False:
            # The write may be refused, as by a quota on ConfigMaps, which must not hold up the job.
            with contextlib.suppress(ApiError):
                await self._kept_of(job).add(job_as_owner(job.name, self._host.resource_uid(job)), log_tails, failed)

    def _kept_of(self, job: JobRef) -> KeptOutput:
        shared = self._watch.kept_outputs.setdefault(job.uid, KeptOutput(self._api, job.namespace, job.uid))
        return self._kept.setdefault(job, shared)

    async def read_log_tails(self, job: JobRef, tries: Sequence[EndedTry]) -> dict[EndedTry, list[bytes] | None]:
        """Returns the tries' log tails. A try whose pod is still there is left out: its log is yet to be read."""
        log_tails: dict[EndedTry, list[bytes] | None] = {}
        kept = None
        for tried in tries:
            pod = self._watch.by_name.get(pod_name(job, tried.task))
            log_tail = self._log_tails.get((job, tried.failed), {}).get((tried.task, tried.attempt))
            if log_tail is None and pod and (pod.try_spec.job, pod.try_spec.attempt) == (job, tried.attempt):
                continue
            if log_tail is None and tried.failed:
                if kept is None:
                    kept = await self._kept_of(job).read_all()
                packed = kept.get(RunId.of(job), {}).get((tried.task, tried.attempt))
                log_tail = _without_timestamps(kept_output.unpacked(packed)) if packed else None
            log_tails[tried] = None if log_tail is None else [log_tail]
        return log_tails

    async def kept_tasks(self, job: JobRef) -> list[tuple[RunId, list[int]]]:
        """Returns each run of the job with the tasks whose output is still kept."""
        kept = await self._kept_of(job).read_all()
        return [(run, [task for task, _ in tries]) for run, tries in kept.items()]

    async def erase(self, job: JobRef) -> None:
        await self._kept_of(job).erase()

    def keep_only(self, jobs: Mapping[JobRef, JobSnapshot]) -> None:
        self._kept = {job: kept for job, kept in self._kept.items() if job in jobs}
        self._log_tails = {key: latest for key, latest in self._log_tails.items() if key[0] in jobs}


def _has_failed(pod: Pod, task: TaskSpec) -> bool:
    result = result_of(pod)
    if not isinstance(result, Ended) or result.outcome is Outcome.SUCCEEDED:
        return False
    return not (result.outcome is Outcome.ERROR and had_nothing_to_publish(task, result.exit_code))


def _without_timestamps(log_tail: bytes) -> bytes:
    """Returns the last `LOG_TAIL_BYTES` of the text."""
    lines = kept_output.stamped_lines(log_tail.removeprefix(kept_output.CUT))
    return b"".join(text for _, text in lines)[-LOG_TAIL_BYTES:]
