"""A task's pod, cut down to what decisions need."""

from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

from pydantic import ValidationError

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.backends.kube_api import Json
from poolkeeper.backends.kubernetes.disruptions import Disruption, disruption_of
from poolkeeper.backends.kubernetes.try_spec import TrySpec

CONTAINER = "task"
# Selects the pods of every task.
_OUR_LABELS = (names.JOB_UID_LABEL, names.INDEX_LABEL)
OURS = ",".join(_OUR_LABELS)

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "ImageInspectError")
_CREATE_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError", "CrashLoopBackOff")


class Stage(Enum):
    UNSCHEDULED = auto()
    STARTING = auto()
    RUNNING = auto()
    # The task can't run in it any more.
    ENDED = auto()


class ContainerExit(NamedTuple):
    code: int
    reason: str
    message: str
    at: float | None


@dataclass(frozen=True, slots=True)
class Pod:
    name: str
    uid: str
    version: int
    try_spec: TrySpec
    created: float
    node: str | None
    stage: Stage
    started: float | None
    exit: ContainerExit | None
    # When it should have gone, if it is being deleted.
    deadline: float | None
    timed_out: bool
    # What ended it from outside, if anything did.
    disruption: Disruption | None
    # Why it doesn't get on, in the cluster's words.
    trouble: Cause | None
    # Its node has stopped reporting.
    is_out_of_touch: bool
    # Its scheduling gates. Kueue holds a pod with one until its queue has quota.
    gates: tuple[str, ...] = ()

    @property
    def deleting(self) -> bool:
        return self.deadline is not None

    @property
    def finds_no_node(self) -> bool:
        return self.stage is Stage.UNSCHEDULED and bool(self.trouble and self.trouble.reason is Reason.UNSCHEDULABLE)


def pods_path(namespace: str | None, name: str = "") -> str:
    return f"/api/v1/namespaces/{namespace}/pods/{name}".rstrip("/") if namespace else "/api/v1/pods"


def has_our_labels(body: Json) -> bool:
    return all(label in body["metadata"].get("labels", {}) for label in _OUR_LABELS)


def read_pod(body: Json) -> Pod | None:
    """None for one that only has our labels, such as a copy."""
    meta, status = body["metadata"], body.get("status", {})
    annotations = meta.get("annotations", {})
    try:
        try_spec = TrySpec.model_validate_json(annotations.get(names.TRY_ANNOTATION, ""))
    except ValidationError:
        return None
    if try_spec.pod_name != meta["name"]:
        return None
    state = _container_state(status)
    ended = state.get("terminated")
    return Pod(
        name=meta["name"],
        uid=meta["uid"],
        version=int(meta["resourceVersion"]),
        try_spec=try_spec,
        created=_epoch(meta["creationTimestamp"]) or 0.0,
        node=body["spec"].get("nodeName"),
        stage=_stage(body, state),
        started=_epoch((ended or state.get("running", {})).get("startedAt")),
        exit=ended and _exit(ended),
        deadline=_epoch(meta.get("deletionTimestamp")),
        timed_out=names.TIMED_OUT_ANNOTATION in annotations or status.get("reason") == "DeadlineExceeded",
        disruption=disruption_of(body, state),
        trouble=trouble_of(status),
        is_out_of_touch="running" in state and _is_marked_not_ready(status),
        gates=tuple(gate["name"] for gate in body["spec"].get("schedulingGates", ())),
    )


def _is_marked_not_ready(status: Json) -> bool:
    """The node controller does that to a silent node's pods. A readiness gate that a webhook added looks alike."""
    conditions = _conditions(status)
    ready = conditions.get("Ready", {})
    if ready.get("status") == "True" or ready.get("reason") == "ReadinessGatesNotReady":
        return False
    return conditions.get("ContainersReady", {}).get("status") == "True"


def _conditions(status: Json) -> dict[str, Json]:
    return {each["type"]: each for each in status.get("conditions", ())}


def _container_state(status: Json) -> Json:
    return next((each["state"] for each in status.get("containerStatuses", ()) if each["name"] == CONTAINER), {})


def _epoch(text: str | None) -> float | None:
    """A container that couldn't be started has 1970 as its start."""
    return max(0.0, datetime.fromisoformat(text).timestamp()) or None if text else None


def _exit(ended: Json) -> ContainerExit:
    return ContainerExit(
        ended["exitCode"], ended.get("reason", ""), ended.get("message", ""), _epoch(ended.get("finishedAt"))
    )


def _stage(body: Json, state: Json) -> Stage:
    """The container's end is not enough, since the kubelet says that it evicted a pod only with the final phase."""
    status = body.get("status", {})
    if status.get("phase") in ("Succeeded", "Failed"):
        return Stage.ENDED
    if not body["spec"].get("nodeName"):
        # A pod that is being deleted can't be bound any more.
        return Stage.ENDED if "deletionTimestamp" in body["metadata"] else Stage.UNSCHEDULED
    if "terminated" in state:
        # A sidecar that a webhook added would keep the pod running for good.
        has_sidecar = any("terminated" not in each["state"] for each in status["containerStatuses"])
        return Stage.ENDED if has_sidecar else Stage.RUNNING
    return Stage.RUNNING if "running" in state else Stage.STARTING


def trouble_of(status: Json) -> Cause | None:
    scheduled = _conditions(status).get("PodScheduled", {})
    # That reason stays after the last gate has gone, until the scheduler looks at the pod.
    if scheduled.get("status") == "False" and scheduled.get("reason") != "SchedulingGated":
        # What follows is about preempting other pods, and seldom helps.
        said = scheduled.get("message", "").partition(" preemption:")[0].rstrip(". ")
        if scheduled.get("reason") != "Unschedulable":
            return Cause(Reason.POD_NOT_STARTING, said or scheduled.get("reason", ""))
        is_about_claim = "persistentvolumeclaim" in said.lower()
        return Cause(Reason.STORAGE_UNUSABLE if is_about_claim else Reason.UNSCHEDULABLE, said)
    for container in status.get("initContainerStatuses", ()):
        if cause := _waiting_trouble(container["state"]):
            return Cause(Reason.POD_NOT_STARTING, f"init container {container['name']}: {cause.message}")
    return _waiting_trouble(_container_state(status))


def _waiting_trouble(state: Json) -> Cause | None:
    waiting = state.get("waiting", {})
    if waiting.get("reason") not in (*_PULL_FAILURES, *_CREATE_FAILURES):
        return None
    reason = Reason.IMAGE_NOT_PULLED if waiting["reason"] in _PULL_FAILURES else Reason.POD_NOT_STARTING
    return Cause(reason, waiting.get("message") or waiting["reason"])
