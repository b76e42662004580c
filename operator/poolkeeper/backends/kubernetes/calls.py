"""Makes the API calls that write to pods."""

import contextlib
from collections.abc import Iterator

from poolkeeper.api import names
from poolkeeper.backends.kube_api import CONFLICT, INVALID, METADATA, NOT_FOUND, ApiError, Json, KubeApi
from poolkeeper.backends.kubernetes.pods import Pod, pods_path

# Seconds between SIGTERM and SIGKILL when we end a try, as on a local pool. An eviction gives Kubernetes' usual 30 s.
GRACE = 5
_PATCH = "application/strategic-merge-patch+json"


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except ApiError as refusal:
        is_another = refusal.status == CONFLICT or (refusal.status == INVALID and "metadata.uid" in refusal.said)
        if refusal.status != NOT_FOUND and not is_another:
            raise


class PodCalls:
    """Creates, patches and deletes pods in one namespace.

    Each patch and deletion names the pod's uid, so it can't reach the next try's pod, which has the same name.
    """

    def __init__(self, api: KubeApi, namespace: str) -> None:
        self._api = api
        self._namespace = namespace

    async def create(self, body: Json, dry_run: bool = False) -> Json:
        query = {"dryRun": "All"} if dry_run else None
        created: Json = await self._api.request("POST", pods_path(self._namespace), body, query=query)
        return created

    async def stop(self, pod: Pod, if_unchanged: bool = False) -> Json | None:
        """Deletes the pod, which our finalizer keeps readable. Returns the pod, unless it has gone or changed."""
        preconditions = {"uid": pod.uid}
        if if_unchanged:
            preconditions["resourceVersion"] = str(pod.version)
        return await self._delete(pod.name, preconditions)

    async def mark_timed_out(self, pod: Pod) -> None:
        await self._patch(pod.name, {"uid": pod.uid, "annotations": {names.TIMED_OUT_ANNOTATION: "true"}})

    async def put_labels_back(self, pod: Pod) -> Json | None:
        """Restores the labels by which the watch finds the pod. Returns the pod, unless it has gone."""
        labels = {names.JOB_UID_LABEL: pod.try_spec.job.uid, names.INDEX_LABEL: str(pod.try_spec.task)}
        with _unless_gone():
            patch = {"metadata": {"uid": pod.uid, "labels": labels}}
            path = pods_path(self._namespace, pod.name)
            body: Json = await self._api.request("PATCH", path, patch, content_type=_PATCH)
            return body
        return None

    async def remove(self, name: str, uid: str, grace: int = GRACE) -> None:
        """Removes the pod for good. The finalizer comes off first, since a pod that has ended then goes at once."""
        await self.remove_finalizer(name, uid)
        await self._delete(name, {"uid": uid}, grace)

    async def remove_finalizer(self, name: str, uid: str) -> None:
        await self._patch(name, {"uid": uid, "$deleteFromPrimitiveList/finalizers": [names.FINALIZER]})

    async def _patch(self, name: str, metadata: Json) -> None:
        with _unless_gone():
            path = pods_path(self._namespace, name)
            await self._api.request("PATCH", path, {"metadata": metadata}, content_type=_PATCH, accept=METADATA)

    async def _delete(self, name: str, preconditions: Json, grace: int = GRACE) -> Json | None:
        with _unless_gone():
            options = {"gracePeriodSeconds": grace, "preconditions": preconditions}
            body: Json = await self._api.request("DELETE", pods_path(self._namespace, name), options)
            return body
        return None
