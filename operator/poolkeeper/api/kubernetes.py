"""`spec.kubernetes` of an ElasticPool. Only what is listed here reaches a pod, so none can ask for privilege."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from poolkeeper.api import names
from poolkeeper.api.affinity import Affinity
from poolkeeper.api.model import Model, ObjectName, Rule
from poolkeeper.api.units import Bytes

_Id = Annotated[int, Field(ge=0, lt=2**31)]
_LabelValue = Annotated[str, Field(max_length=63, pattern=r"^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$")]
_Annotations = Annotated[dict[str, Annotated[str, Field(max_length=4096)]], Field(max_length=32)]
_RESERVED_PREFIX = f"{names.GROUP}/"
# Annotations with these prefixes can switch a container's confinement off.
_SECURITY_ANNOTATIONS = ("container.apparmor.security.", "container.seccomp.security.", "seccomp.security.")


def _no_key_starts_with(field: str, prefixes: tuple[str, ...]) -> Rule:
    starts = " || ".join(f"key.startsWith('{prefix}')" for prefix in prefixes)
    return Rule(
        f"!has(self.{field}) || !self.{field}.exists(key, {starts})",
        f"no key of {field} may start with {' or '.join(prefixes)}",
        field,
        lambda spec: not any(key.startswith(prefixes) for key in getattr(spec, field)),
    )


class Toleration(Model):
    """Lets a task's pod run on nodes that have a matching taint."""

    key: Annotated[str, Field(max_length=317)] | None = None
    """The taint's key."""
    operator: Literal["Equal", "Exists"] | None = None
    """How the taint's value is matched. Default: Equal."""
    value: _LabelValue | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint effect to tolerate. Default: any."""
    toleration_seconds: int | None = None
    """How long a pod stays after a NoExecute taint."""


class NodeGroup(Model):
    """Selects the cluster's spot nodes, or its dedicated nodes."""

    rules: ClassVar = [_no_key_starts_with("annotations", (_RESERVED_PREFIX, *_SECURITY_ANNOTATIONS))]

    node_selector: Annotated[dict[str, _LabelValue], Field(max_length=32)] = {}
    """Labels that the node must have."""
    tolerations: Annotated[list[Toleration], Field(max_length=32)] = []
    """Tolerations for pods on these nodes, as in a pod's spec."""
    annotations: _Annotations = {}
    """Annotations for pods on these nodes. They override `kubernetes.annotations`."""


class PullSecret(Model):
    """Names a Secret with the credentials of an image registry."""

    name: ObjectName
    """The name of a Secret labelled for tasks."""


class SeccompProfile(Model):
    """Limits the system calls that a task may make."""

    type: Literal["RuntimeDefault", "Localhost"]
    """Whether to use the container runtime's default profile, or a file on the node."""
    localhost_profile: Annotated[str, Field(max_length=256)] | None = None
    """For `Localhost`: the profile's path on the node."""


class PodSecurity(Model):
    """The fields of a pod's `securityContext` that a pool may set."""

    run_as_user: _Id | None = None
    """The user id that tasks run as. Default: the image's."""
    run_as_group: _Id | None = None
    """The group id that tasks run as. Default: the image's."""
    run_as_non_root: bool | None = None
    """Refuse an image that would run as root. The `restricted` Pod Security level needs it."""
    fs_group: _Id | None = None
    """The group that gets to write to the storage."""
    fs_group_change_policy: Literal["Always", "OnRootMismatch"] = "OnRootMismatch"
    """When the storage's files are given to `fsGroup`. `Always` walks through all of the storage for every task."""
    supplemental_groups: Annotated[list[_Id], Field(max_length=32)] | None = None
    """More groups that tasks belong to."""
    seccomp_profile: SeccompProfile | None = None
    """The pods' seccomp profile. Default: RuntimeDefault."""


class KubernetesSpec(Model):
    """Describes the pods in which a kubernetes pool runs its tasks."""

    rules: ClassVar = [
        _no_key_starts_with("labels", (_RESERVED_PREFIX,)),
        _no_key_starts_with("annotations", (_RESERVED_PREFIX, *_SECURITY_ANNOTATIONS)),
        Rule(
            "!has(self.priorityClassName) || !self.priorityClassName.startsWith('system-')",
            "tasks may not have a system priority class",
            "priorityClassName",
            lambda spec: not (spec.priority_class_name or "").startswith("system-"),
        ),
    ]

    spot: NodeGroup | None = None
    """The nodes that spot pods run on. When this is set, the pool's `capacity` is Spot by default."""
    dedicated: NodeGroup | None = None
    """The nodes that all other pods run on. Default: any node."""
    service_account_name: ObjectName | None = None
    """A ServiceAccount labelled for tasks. Default: `poolkeeper-task`, which the operator makes, with no token."""
    image_pull_secrets: Annotated[list[PullSecret], Field(max_length=8)] = []
    """Secrets for pulling private images."""
    priority_class_name: ObjectName | None = None
    """The pods' PriorityClass."""
    runtime_class_name: ObjectName | None = None
    """The pods' RuntimeClass, such as `nvidia` or `gvisor`."""
    affinity: Affinity | None = None
    """The pods' affinity, as in a pod's spec. Its terms can select only pods of the pool's namespace."""
    limit_cpu: bool | None = None
    """Limit each container to the cores that its task booked. Default: only if the cluster refuses the pod
    otherwise."""
    shared_memory: Bytes | None = None
    """The size of `/dev/shm`, such as 2Gi. What a task puts there counts as its memory. Default: the runtime's 64Mi."""
    security_context: PodSecurity | None = None
    """The user, groups and seccomp profile that tasks run with."""
    labels: Annotated[dict[str, _LabelValue], Field(max_length=32)] = {}
    """Labels for every pod."""
    annotations: _Annotations = {}
    """Annotations for every pod."""

    def annotations_on(self, spot: bool) -> dict[str, str]:
        group = self.spot if spot else self.dedicated
        return self.annotations | (group.annotations if group else {})
