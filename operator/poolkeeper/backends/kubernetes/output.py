"""Reads a try's output from its pod, or from the kept log tail once the pod has gone."""

from collections.abc import AsyncIterator

from poolkeeper.api.job import MAX_RETRIES
from poolkeeper.backends.history import RunId, run_meant
from poolkeeper.backends.kube_api import (
    BAD_REQUEST,
    NOT_FOUND,
    ApiError,
    KubeApi,
    explaining_forbidden_read,
    read_if_there,
)
from poolkeeper.backends.kubernetes.kept_output import CUT, KeptByRun, KeptOutput, stamped_lines, unpacked
from poolkeeper.backends.kubernetes.pods import CONTAINER, Pod, Stage, pods_path, read_pod
from poolkeeper.backends.kubernetes.try_spec import pod_name
from poolkeeper.backends.output import Chunk, TryAddress
from poolkeeper.jobs.snapshot import JobRef

# How much of a timestamp gives the time to the second.
_WHOLE_SECOND_LENGTH = len("2027-01-01T00:00:00")
_TRUNCATION_NOTICE = b"poolkeeper: the pod has gone, and only the end of its output was kept\n"


async def read_log(api: KubeApi, namespace: str, name: str, **query: str) -> bytes:
    query |= {"container": CONTAINER, "timestamps": "true"}
    return await api.read_bytes(f"{pods_path(namespace, name)}/log", query)


class PodOutput:
    """Follows the output of one try. Each read yields only the lines that are new."""

    is_complete = True

    def __init__(self, reader: "PodOutputReader", address: TryAddress, pod: Pod | None) -> None:
        self._reader = reader
        self.address = address
        self._pod = pod
        # The timestamp of the last line that was yielded.
        self._last_stamp = b""

    async def read_new(self) -> AsyncIterator[Chunk]:
        log = await self._from_pod() if self._pod else None
        if log is None:
            log = await self._reader.kept_of(self.address, read_again=self._pod is not None)
            self._pod = None
        if log.startswith(CUT) and not self._last_stamp:
            yield Chunk(_TRUNCATION_NOTICE, is_stderr=True)
        lines = [(stamp, text) for stamp, text in stamped_lines(log.removeprefix(CUT)) if stamp > self._last_stamp]
        self._last_stamp = max((stamp for stamp, _ in lines), default=self._last_stamp)
        if lines:
            yield Chunk(b"".join(text for _, text in lines))

    async def _from_pod(self) -> bytes | None:
        job = self.address.job
        reader = self._reader
        since = {}
        # The timestamps carry the node's zone, which is UTC nearly everywhere.
        if self._last_stamp.endswith(b"Z"):
            since["sinceTime"] = f"{self._last_stamp[:_WHOLE_SECOND_LENGTH].decode()}Z"
        try:
            log = await read_log(reader.api, job.namespace, pod_name(job, self.address.task), **since)
        except ApiError as refusal:
            log = None
            if refusal.status not in (NOT_FOUND, BAD_REQUEST):
                raise
        # By now the pod of that name may be the next try's.
        present = await reader.begun_pod(job, self.address.task)
        if present and present.try_spec.attempt == self.address.attempt:
            return log
        return None


class PodOutputReader:
    """Finds a try's output, in its pod or in the job's ConfigMaps, over the user's own connection."""

    def __init__(self, api: KubeApi) -> None:
        self.api = api
        self._kept: KeptByRun | None = None
        # The reruns and tasks that were looked for. A second look means that the user waits for news, so the kept
        # output is read again.
        self._asked: set[tuple[int, int]] = set()

    async def begun_pod(self, job: JobRef, task: int) -> Pod | None:
        body = await read_if_there(self.api, pods_path(job.namespace, pod_name(job, task)))
        pod = read_pod(body) if body else None
        if pod is None or not (pod.started or pod.stage is Stage.RUNNING):
            return None
        run = RunId.of(pod.try_spec.job)
        return pod if run == run_meant(job, [run]) else None

    async def _all_kept(self, job: JobRef, read_again: bool) -> dict[tuple[int, int], str]:
        if self._kept is None or read_again:
            self._kept = await KeptOutput(self.api, job.namespace, job.uid).read_all()
        return self._kept.get(run_meant(job, self._kept), {})

    async def kept_of(self, address: TryAddress, read_again: bool) -> bytes:
        kept = await self._all_kept(address.job, read_again)
        packed = kept.get((address.task, address.attempt))
        return unpacked(packed) if packed else b""

    async def find(self, job: JobRef, task: int, attempt: int | None) -> PodOutput | None:
        is_asked_again = (job.rerun, task) in self._asked
        self._asked.add((job.rerun, task))
        with explaining_forbidden_read("this output", "pods, pods/log and configmaps", job.namespace):
            pod = await self.begun_pod(job, task)
            if pod and attempt in (None, pod.try_spec.attempt):
                return PodOutput(self, TryAddress(job, task, pod.try_spec.attempt), pod)
            kept = await self._all_kept(job, read_again=is_asked_again)
        tries = [number for number in range(1, MAX_RETRIES + 2) if (task, number) in kept and attempt in (None, number)]
        if not tries:
            return None
        return PodOutput(self, TryAddress(job, task, tries[-1]), None)

    async def close(self) -> None:
        """Does nothing, since the connection belongs to the caller."""
