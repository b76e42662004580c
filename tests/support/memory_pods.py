"""The pods of a cluster in memory, on which the real kubernetes backend runs on virtual time.

It plays the API server, the scheduler and the kubelets. Every pod gets a node of its own, if the trace has spot for it.
"""

import asyncio
import itertools
import json
from collections import Counter
from dataclasses import replace

from poolkeeper.api import names
from poolkeeper.api.conditions import timestamp
from poolkeeper.backends.kube_api import ApiError
from poolkeeper.backends.kubernetes.provider import KubernetesProvider
from poolkeeper.simulation.cloud import Cloud, Try
from tests.support.bills import HOUR, NODE_CORES, PRICES

START_SECONDS = 2
STOP_SECONDS = 1
TERMINATED = 143
NO_NODE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "0/0 nodes are available"}
NODE_SHUT_DOWN = {"reason": "Terminated", "message": "Pod was terminated in response to imminent node shutdown."}


def _try_of(pod):
    return json.loads(pod["metadata"]["annotations"][names.TRY_ANNOTATION])


class MemoryPods(Cloud):
    """Bills each pod for the cores that it requested, while its container runs."""

    def __init__(self, clock, script, trace, assumptions, report):
        super().__init__(clock, script, trace, replace(assumptions, boot=START_SECONDS), report)
        self.client = _Api(self)
        self.by_pool, self.by_job = Counter(), Counter()
        # By path. A write replaces a body, so one that was handed out never changes.
        self.pods = {}
        self.version = 0
        self.changes = []
        self.changed = asyncio.Event()
        self._path_of, self._began = {}, {}
        self._uids = itertools.count()

    @property
    def bill(self):
        return self.by_pool.total()

    def provider(self):
        return _Provider(self.client)

    def leftovers(self):
        return list(self.pods)

    def create(self, path, body):
        if path in self.pods:
            raise ApiError(409, "the pod exists")
        marks = {"uid": f"pod-{next(self._uids)}", "creationTimestamp": timestamp(self.now)}
        self._store(path, body | {"metadata": body["metadata"] | marks, "status": {"phase": "Pending"}})
        created = self.pods[path]
        self._schedule(path)
        return created

    def patch(self, path, metadata):
        pod = self._matching(path, {"uid": metadata["uid"]})
        present = pod["metadata"]
        merged = {field: present[field] | metadata.get(field, {}) for field in ("labels", "annotations")}
        dropped = metadata.get("$deleteFromPrimitiveList/finalizers", ())
        merged["finalizers"] = [name for name in present["finalizers"] if name not in dropped]
        return self._store(path, pod | {"metadata": present | merged})

    def delete(self, path, options):
        pod = self._matching(path, options["preconditions"])
        if "deletionTimestamp" in pod["metadata"]:
            return pod
        deadline = {"deletionTimestamp": timestamp(self.now + options["gracePeriodSeconds"])}
        for vm in [vm for vm, placed in self._path_of.items() if placed == path]:
            self._at(self.now + STOP_SECONDS, lambda vm=vm: vm in self._path_of and self._end(vm, TERMINATED))
        return self._store(path, pod | {"metadata": pod["metadata"] | deadline})

    def _matching(self, path, preconditions):
        if path not in self.pods:
            raise ApiError(404, "no such pod")
        if not preconditions.items() <= self.pods[path]["metadata"].items():
            raise ApiError(409, "the pod has changed")
        return self.pods[path]

    def _store(self, path, pod):
        self.version += 1
        metadata = pod["metadata"] | {"resourceVersion": str(self.version)}
        pod = self.pods[path] = pod | {"metadata": metadata}
        is_gone = "deletionTimestamp" in metadata and not metadata["finalizers"] and path not in self._path_of.values()
        if is_gone:
            del self.pods[path]
        self.changes.append((path, {"type": "DELETED" if is_gone else "MODIFIED", "object": pod}))
        self.changed.set()
        self.changed = asyncio.Event()
        return pod

    def _set_status(self, path, phase, state, **more):
        status = {"phase": phase, "containerStatuses": [{"name": "task", "state": state}]} | more
        self._store(path, self.pods[path] | {"status": status})

    def _at(self, when, action):
        """A kubelet reports at once, and not at the next tick."""
        super()._at(when, action)
        asyncio.get_running_loop().call_later(when - self.now + 1e-3, self.catch_up)

    def _act(self):
        for path, pod in list(self.pods.items()):
            if "nodeName" not in pod["spec"] and "deletionTimestamp" not in pod["metadata"]:
                self._schedule(path)

    def has_dedicated_node_for(self, pod):
        return True

    def has_spot_node_for(self, pod):
        return self.spare_spot > 0

    def _schedule(self, path):
        pod = self.pods[path]
        is_dedicated = _try_of(pod)["capacity"] == "Dedicated"
        if self.has_dedicated_node_for(pod) if is_dedicated else self.has_spot_node_for(pod):
            vm = self._add_vm(is_dedicated, 1)
            self._path_of[vm] = path
            self._store(path, pod | {"spec": pod["spec"] | {"nodeName": vm.name}, "status": {"phase": "Pending"}})
        elif "conditions" not in pod["status"]:
            self._store(path, pod | {"status": {"phase": "Pending", "conditions": [NO_NODE]}})

    def _fill(self, vm):
        if path := self._path_of.get(vm):
            given = _try_of(self.pods[path])
            *_, uid, rerun, began = given["job"]
            self._began[vm] = self.now
            self._start(vm, Try(uid, given["task"], given["attempt"], rerun, began), 1)
            self._set_status(path, "Running", {"running": {"startedAt": timestamp(self.now)}})

    def _on_end(self, vm, run, since, exit_code):
        self._end(vm, exit_code)

    def _on_preempted(self, vm, lost):
        self._end(vm, TERMINATED, **NODE_SHUT_DOWN)

    def _end(self, vm, exit_code, **more):
        path = self._path_of.pop(vm)
        self._remove_vm(vm)
        ended = {"exitCode": exit_code, "reason": "Error" if exit_code else "Completed"}
        if began := self._began.pop(vm, None):
            ended |= {"startedAt": timestamp(began), "finishedAt": timestamp(self.now)}
            self._bill(self.pods[path], vm, self.now - began)
        self._set_status(path, "Failed" if exit_code else "Succeeded", {"terminated": ended}, **more)

    def _bill(self, pod, vm, seconds):
        labels = pod["metadata"]["labels"]
        cores = int(pod["spec"]["containers"][0]["resources"]["requests"]["cpu"].removesuffix("m")) / 1000
        amount = seconds / HOUR * PRICES["dedicated" if vm.dedicated else "spot"] * cores / NODE_CORES
        self.by_pool[labels[names.POOL_LABEL]] += amount
        self.by_job[labels[names.JOB_UID_LABEL]] += amount


class _Provider(KubernetesProvider):
    def __init__(self, api):
        self._api = api

    def _with_api(self, context):
        return replace(context, api=self._api, settings=context.settings.model_copy(update={"allow_kubernetes": True}))

    async def open(self, pool, host, context):
        return await super().open(pool, host, self._with_api(context))

    async def collect_garbage(self, owned_uids, context):
        await super().collect_garbage(owned_uids, self._with_api(context))


class _Api:
    """The `KubeApi` of the cluster. Objects other than pods are stored as they come."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._others = {}

    async def request(self, method, path, body=None, *, query=None, **_):
        cluster = self._cluster
        cluster.catch_up()
        if method == "POST":
            body = body | {"metadata": body["metadata"] | {"namespace": path.split("/")[4]}}
            path = f"{path}/{body['metadata']['name']}"
        if path.endswith("/pods"):
            items = [pod for at, pod in cluster.pods.items() if at.startswith(path.removesuffix("pods"))]
            return {"metadata": {"resourceVersion": str(cluster.version)}, "items": items}
        objects = cluster.pods if "/pods/" in path else self._others
        if method in ("GET", "DELETE") and path not in objects:
            raise ApiError(404, "not found")
        if method == "GET":
            return objects[path]
        if objects is self._others:
            return objects.pop(path) if method == "DELETE" else objects.update({path: body}) or body
        if method == "POST":
            return body if query else cluster.create(path, body)
        return cluster.patch(path, body["metadata"]) if method == "PATCH" else cluster.delete(path, body)

    async def read_bytes(self, path, query):
        return b""

    async def watch(self, path, query):
        cluster = self._cluster
        seen = int(query["resourceVersion"])
        while True:
            if seen == cluster.version:
                await cluster.changed.wait()
            at, event = cluster.changes[seen]
            seen += 1
            if at.startswith(path):
                yield event
