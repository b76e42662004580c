"""Plays the scheduler and a kubelet by writing pods' status, for ends that the test node can't bring about."""

from datetime import UTC, datetime


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class PlayedKubelet:
    def __init__(self, kube):
        self._kube = kube
        # From Kubernetes 1.34, a kubelet says which generation of the pod it has seen.
        self.reports_generation = True

    async def open(self):
        """A cluster's controllers would make this account, and no pod is admitted without it."""
        await self._kube.request("POST", "serviceaccounts", body={"metadata": {"name": "default"}})
        return self

    async def new_pod(self):
        (pod,) = await self._kube.pods(1, lambda pod: "nodeName" not in pod["spec"])
        return pod

    async def set_status(self, pod, state=None, **status):
        if self.reports_generation:
            present = await self._kube.get("pods", pod["metadata"]["name"])
            seen = {"observedGeneration": present["metadata"]["generation"]}
            conditions = status.get("conditions", present["status"].get("conditions", []))
            others = [each for each in conditions if each["type"] != "Initialized"]
            status |= seen | {"conditions": [*others, {"type": "Initialized", "status": "True"} | seen]}
        container = {"name": "task", "image": "", "imageID": "", "ready": False, "restartCount": 0, "state": state}
        status |= {"containerStatuses": [container]} if state else {}
        await self._kube.patch("pods", f"{pod['metadata']['name']}/status", {"status": status})

    async def bind(self, pod=None):
        pod = pod or await self.new_pod()
        name = pod["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "played"}}
        await self._kube.request("POST", "pods", f"{name}/binding", binding)
        return pod

    async def start(self, pod=None):
        pod = await self.bind(pod)
        await self.set_status(pod, {"running": {"startedAt": _now()}}, phase="Running")
        return pod

    async def end(self, pod, code=0, reason="Completed", pod_reason=None, **status):
        """`reason` is the container's."""
        status |= {"reason": pod_reason} if pod_reason else {}
        ended = {"exitCode": code, "reason": reason, "startedAt": _now(), "finishedAt": _now()}
        await self.set_status(pod, {"terminated": ended}, **{"phase": "Failed" if code else "Succeeded"} | status)

    async def reject(self, reason, message):
        """A kubelet checks again that a pod fits. If it doesn't, no container is ever made."""
        pod = await self.bind()
        await self.set_status(pod, phase="Failed", reason=reason, message=f"Pod was rejected: {message}")
        return pod

    async def fail_init_container(self, name):
        pod = await self.bind()
        ended = {"exitCode": 1, "reason": "Error", "startedAt": _now(), "finishedAt": _now()}
        init = {"name": name, "image": "", "imageID": "", "ready": False, "restartCount": 0}
        statuses = [init | {"state": {"terminated": ended}}]
        waiting = {"waiting": {"reason": "PodInitializing"}}
        await self.set_status(pod, waiting, phase="Failed", initContainerStatuses=statuses)
        return pod

    async def run(self, code=0, reason="Completed"):
        pod = await self.start()
        await self.end(pod, code, reason)
        return pod
