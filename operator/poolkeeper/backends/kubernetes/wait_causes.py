"""Explains why a pod is refused, isn't scheduled or doesn't start. Each cause says what to change."""

from poolkeeper.api.conditions import Cause, ConditionType, Reason
from poolkeeper.backends.kubernetes.disruptions import EndedBy
from poolkeeper.backends.kubernetes.pods import Pod, Stage

# Seconds before a pod's wait is reported. The scheduler often turns a pod down for a moment, while the one before it is
# terminating.
_REPORT_AFTER = 2.0
# Pulling a large image or attaching a volume takes minutes, and the pod's status doesn't say which it is.
_SLOW_START = 180.0
# Seconds after which a pod that no scheduler has looked at is reported.
_NO_SCHEDULER = 30.0
# Seconds past its deletionTimestamp after which a pod's node counts as lost.
_OVERDUE = 30.0

# The pool's condition for each reason. Any other reason shows as UnrunnableTasks.
POOL_CONDITIONS = {
    Reason.UNSCHEDULABLE: ConditionType.CAPACITY_SHORT,
    Reason.QUOTA_EXCEEDED: ConditionType.QUOTA_BLOCKED,
    Reason.NODE_LOST: ConditionType.NODES_UNHEALTHY,
}
_ADVICE = {
    Reason.UNSCHEDULABLE: "add nodes, lower the job's resources, or change the pool's nodeSelector and tolerations",
    Reason.STORAGE_UNUSABLE: "see kubectl describe pvc, or change the pool's storage.persistentVolumeClaim",
    Reason.IMAGE_NOT_PULLED: "set the pool's imagePullSecrets, or cancel the job and rerun it with another image",
    Reason.POD_NOT_STARTING: "run kubectl describe pod for details, and check the pool's spec.kubernetes",
    Reason.QUOTA_EXCEEDED: "raise the ResourceQuota, lower the pool's maxNodes, or request what the quota requires",
    Reason.OUTSIDE_LIMIT_RANGE: "change the job's resources, or the namespace's LimitRange",
    Reason.POD_SECURITY_REFUSED: "set the pool's kubernetes.securityContext to {runAsNonRoot: true, runAsUser: 1000}",
    Reason.POD_REFUSED: "change the job, the pool or that policy",
}
# Words of the API server's refusals. A LimitRange's default limit below the request makes the pod invalid.
_REFUSALS = {
    "exceeded quota": Reason.QUOTA_EXCEEDED,
    "failed quota": Reason.QUOTA_EXCEEDED,
    "status unknown for quota": Reason.QUOTA_EXCEEDED,
    "violates PodSecurity": Reason.POD_SECURITY_REFUSED,
    " per Container ": Reason.OUTSIDE_LIMIT_RANGE,
    " per Pod ": Reason.OUTSIDE_LIMIT_RANGE,
    "must be less than or equal to": Reason.OUTSIDE_LIMIT_RANGE,
}
# A message with one of these holds a policy's own text, so the words of `_REFUSALS` mean nothing in it.
_POLICIES = ("admission webhook", "ValidatingAdmissionPolicy")


def of_refusal(said: str) -> Cause:
    """Returns the cause of a refused pod. `said` is the API server's message."""
    reason = next((reason for words, reason in _REFUSALS.items() if words in said), Reason.POD_REFUSED)
    if any(words in said for words in _POLICIES):
        reason = Reason.POD_REFUSED
    without_name = said.split(" is forbidden: ", 1)[-1].split(" is invalid: ", 1)[-1]
    return Cause(reason, f"the cluster refuses a pod: {without_name}; {_ADVICE[reason]}")


def asks_for_cpu_limit(said: str) -> bool:
    """A quota says "must specify limits.cpu". LimitRanges and policies each have their own wording."""
    return "cpu" in said.lower() and "limit" in said.lower()


def of_failed_start(pod: Pod) -> Cause | None:
    """Returns the cause if the pod ended before its task could start, in a way that the next pod may repeat."""
    if pod.disruption and pod.disruption.by is EndedBy.REJECTION:
        advice = "if that goes on, repair or cordon the node"
        return Cause(Reason.POD_NOT_STARTING, f"node {pod.node} rejected a pod: {pod.disruption.message}; {advice}")
    if pod.disruption and pod.disruption.by is EndedBy.INIT_CONTAINER:
        advice = "see the webhook that adds it, and the pool's labels and annotations"
        return Cause(Reason.POD_NOT_STARTING, f"a pod's {pod.disruption.message}; {advice}")
    return None


def of_gate(pod: Pod, unchanged_for: float) -> Cause | None:
    """Returns a cause if the pod waits at a scheduling gate. That is a place in a queue, and no fault."""
    if not pod.gates or pod.stage is not Stage.UNSCHEDULED or unchanged_for < _REPORT_AFTER:
        return None
    is_kueue = any(gate.startswith("kueue.x-k8s.io/") for gate in pod.gates)
    advice = "; kubectl describe workloads.kueue.x-k8s.io says what Kueue waits for" if is_kueue else ""
    return Cause(Reason.SCHEDULING_GATED, f"pods wait at the scheduling gate {', '.join(pod.gates)}{advice}")


def of_pod(pod: Pod, unchanged_for: float, now: float) -> Cause | None:
    """Returns why the pod makes no progress, if that is worth reporting. Its state is `unchanged_for` seconds old."""
    if is_lost(pod, now):
        return node_lost(pod)
    if pod.deleting or pod.gates or pod.stage not in (Stage.UNSCHEDULED, Stage.STARTING):
        return None
    if pod.wait_cause and unchanged_for >= _REPORT_AFTER:
        what = "no node fits a pod" if pod.wait_cause.reason is Reason.UNSCHEDULABLE else "a pod can't start"
        return Cause(pod.wait_cause.reason, f"{what}: {pod.wait_cause.message}; {_ADVICE[pod.wait_cause.reason]}")
    if pod.stage is Stage.UNSCHEDULED and unchanged_for >= _NO_SCHEDULER:
        return Cause(Reason.POD_NOT_STARTING, "no scheduler has looked at a pod; check that kube-scheduler runs")
    if unchanged_for >= _SLOW_START:
        advice = f"kubectl describe pod {pod.name} shows whether it waits for its image, a volume or the network"
        return Cause(Reason.POD_NOT_STARTING, f"a pod has been starting for minutes; {advice}")
    return None


def is_lost(pod: Pod, now: float) -> bool:
    """Whether the pod's node has stopped reporting, or has failed to end the pod long after its deletion."""
    is_overdue = pod.deadline is not None and now > pod.deadline + _OVERDUE
    return pod.stage is not Stage.ENDED and (pod.node_is_silent or is_overdue)


def node_lost(pod: Pod) -> Cause:
    advice = "if the machine is gone for good, delete its Node, or give it the taint node.kubernetes.io/out-of-service"
    return Cause(Reason.NODE_LOST, f"node {pod.node} doesn't answer, and a task may still run there; {advice}")
