"""Keeps a cache of the task pods in one namespace current, with a list and a watch."""

import asyncio
import logging
import random
from collections import defaultdict
from collections.abc import Callable
from weakref import WeakValueDictionary

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import FORBIDDEN, ApiError, Json, KubeApi, pages
from poolkeeper.backends.kubernetes.calls import PodCalls
from poolkeeper.backends.kubernetes.kept_output import KeptOutput
from poolkeeper.backends.kubernetes.pods import TASK_POD_SELECTOR, Pod, Stage, pods_path, read_pod

log = logging.getLogger(__name__)

# Seconds before the pods are listed again. The pause doubles until a watch lasts for `_LASTING_WATCH` seconds.
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0
_LASTING_WATCH = 10.0
_GONE = 410
_STILL_LISTING = Problem(Reason.KUBERNETES_UNAVAILABLE, "the namespace's pods have not been listed yet")


class PodWatch:
    """Lists and watches one namespace's task pods, as an informer does. The namespace's pools share one."""

    def __init__(self, api: KubeApi, namespace: str) -> None:
        self._api = api
        self._namespace = namespace
        self.by_name: dict[str, Pod] = {}
        # What to call when a pod changes, by the name of its pool.
        self.listeners: dict[str, Callable[[], None]] = {}
        # Pods that disappeared though we hadn't removed them, by the name of their pool. The pool's follower pops them.
        self.vanished: defaultdict[str, list[Pod]] = defaultdict(list)
        # Each job's kept output, by the job's uid. It is shared, since all of a job's pools write to the same pages.
        self.kept_outputs: WeakValueDictionary[str, KeptOutput] = WeakValueDictionary()
        # The uids of pods that we have removed, until the watch has caught up with that.
        self._removed: set[str] = set()
        self._problem: Problem | None = _STILL_LISTING
        self._pause = _FIRST_PAUSE
        self._retry_after = 0.0
        self._has_tried = asyncio.Event()
        self._task = asyncio.create_task(self._follow_forever())

    async def require_current(self) -> None:
        """Waits for the first attempt to list the pods, and raises `Problem` if the cache may be out of date."""
        await self._has_tried.wait()
        if self._problem:
            raise Problem(*self._problem.cause)

    def of_pool(self, name: str) -> list[Pod]:
        return [pod for pod in self.by_name.values() if pod.try_spec.pool == name]

    def record(self, body: Json) -> None:
        """Caches a pod from the watch or from the answer to a write. Versions of a pod may arrive in any order."""
        pod = read_pod(body)
        known = self.by_name.get(body["metadata"]["name"])
        if known and known.version >= int(body["metadata"]["resourceVersion"]):
            return
        if known and (pod is None or pod.uid != known.uid):
            self._record_vanished(known)
        elif known and known.stage is Stage.ENDED:
            # An ended pod isn't updated, since a later deletion would make its result look like an interruption.
            return
        if pod and pod.uid not in self._removed:
            self.by_name[pod.name] = pod
            self._notify_pool(pod)

    def forget(self, pod: Pod) -> None:
        """Drops a pod that we have removed from the cluster, which frees its name."""
        if (known := self.by_name.get(pod.name)) and known.uid == pod.uid:
            del self.by_name[pod.name]
            self._removed.add(pod.uid)

    async def _relabel_or_record_vanished(self, pod: Pod) -> None:
        """A pod that loses our labels leaves the watch as if it had been deleted, and runs on."""
        if body := await PodCalls(self._api, self._namespace).put_labels_back(pod):
            self.record(body)
        elif (known := self.by_name.get(pod.name)) and known.uid == pod.uid:
            self._record_vanished(known)

    def _record_vanished(self, pod: Pod) -> None:
        del self.by_name[pod.name]
        if pod.try_spec.pool in self.listeners:
            self.vanished[pod.try_spec.pool].append(pod)
        self._notify_pool(pod)

    def _notify_pool(self, pod: Pod) -> None:
        if listener := self.listeners.get(pod.try_spec.pool):
            listener()

    async def _follow_forever(self) -> None:
        while True:
            try:
                await self._list_and_follow()
            except Problem as problem:
                self._set_problem(self._explained(problem))
            except Exception:
                log.exception("the watch of pods in namespace %s failed", self._namespace)
                self._set_problem(_STILL_LISTING)
            # The pause has jitter, since an outage ends the watches of all namespaces at once.
            await asyncio.sleep(max(self._pause, self._retry_after) * random.uniform(1, 1.25))
            self._retry_after = 0.0
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    async def _list_and_follow(self) -> None:
        """Returns when the server no longer has the changes since the version that we know."""
        loop = asyncio.get_running_loop()
        version = await self._list()
        self._set_problem(None)
        while version:
            began = loop.time()
            try:
                version = await self._follow(version)
            finally:
                lasted = loop.time() - began
                if lasted >= _LASTING_WATCH:
                    self._pause = _FIRST_PAUSE
            if version and lasted < _FIRST_PAUSE:
                # A proxy may end every watch as soon as it begins, which must not become a busy loop.
                await asyncio.sleep(_FIRST_PAUSE)
        if self._pause > _FIRST_PAUSE:
            # The next list is too far off for pools to go on acting on the cache.
            self._set_problem(_STILL_LISTING)

    def _set_problem(self, problem: Problem | None) -> None:
        self._problem = problem
        self._has_tried.set()
        for listener in self.listeners.values():
            listener()

    def _explained(self, problem: Problem) -> Problem:
        if isinstance(problem, ApiError) and problem.status == FORBIDDEN:
            advice = "set the chart's kubernetesPools.enabled, and kubernetesPools.namespaces if you use it"
            return Problem(Reason.PODS_NOT_ALLOWED, f"the operator may not watch pods in this namespace; {advice}")
        return problem

    async def _list(self) -> str:
        listed = set()
        version = ""
        async for page in pages(self._api, pods_path(self._namespace), {"labelSelector": TASK_POD_SELECTOR}):
            version = page["metadata"]["resourceVersion"]
            for body in page["items"]:
                listed.add(body["metadata"]["uid"])
                self.record(body)
        # A pod that we created after the list began is not missing.
        missing = [pod for pod in self.by_name.values() if pod.uid not in listed and pod.version <= int(version)]
        for pod in missing:
            await self._relabel_or_record_vanished(pod)
        self._removed &= listed
        return version

    async def _follow(self, version: str) -> str:
        """Runs one watch. Returns the resourceVersion to go on from, or "" if the pods must be listed again."""
        query = {"labelSelector": TASK_POD_SELECTOR, "resourceVersion": version, "allowWatchBookmarks": "true"}
        async for event in self._api.watch(pods_path(self._namespace), query):
            if event["type"] == "ERROR":
                error = event["object"]
                if error.get("code") == _GONE:
                    return ""
                # This field stands in for the Retry-After header, since the headers have already been sent.
                self._retry_after = error.get("details", {}).get("retryAfterSeconds", 0)
                raise ApiError(error.get("code", 500), error.get("message", ""))
            meta = event["object"]["metadata"]
            version = meta["resourceVersion"]
            if event["type"] != "BOOKMARK":
                self.record(event["object"])
            if event["type"] == "DELETED":
                self._removed.discard(meta["uid"])
                known = self.by_name.get(meta["name"])
                if not known or known.uid != meta["uid"]:
                    continue
                if names.FINALIZER in meta.get("finalizers", ()):
                    await self._relabel_or_record_vanished(known)
                else:
                    self._record_vanished(known)
        return version

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)
