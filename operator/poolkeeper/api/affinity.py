"""A pod's `affinity`, without the fields that reach into other namespaces."""

from typing import Annotated, Literal

from pydantic import Field

from poolkeeper.api.model import Model

_Key = Annotated[str, Field(min_length=1, max_length=317)]
_Value = Annotated[str, Field(max_length=253)]
_Weight = Annotated[int, Field(ge=1, le=100)]


class Requirement(Model):
    """A test of one label of a node or a pod."""

    key: _Key
    """The key of the label to test."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    """How the label is tested. `Gt` and `Lt` are for nodes only."""
    values: Annotated[list[_Value], Field(max_length=256)] | None = None
    """The values that the label is compared with."""


_Requirements = Annotated[list[Requirement], Field(max_length=32)]


class NodeTerm(Model):
    """Selects nodes by their labels."""

    match_expressions: _Requirements
    """Tests of a node's labels. The node must pass all of them."""


class NodeTerms(Model):
    """Selects the nodes that match any of several terms."""

    node_selector_terms: Annotated[list[NodeTerm], Field(min_length=1, max_length=16)]
    """A node must match at least one of these terms."""


class PreferredNodeTerm(Model):
    """A weighted preference for some nodes."""

    weight: _Weight
    """How much this preference counts against the others."""
    preference: NodeTerm
    """The nodes to prefer."""


class NodeAffinity(Model):
    """Requires or prefers nodes with certain labels."""

    required_during_scheduling_ignored_during_execution: NodeTerms | None = None
    """A pod is scheduled only on a node that matches."""
    preferred_during_scheduling_ignored_during_execution: (
        Annotated[list[PreferredNodeTerm], Field(max_length=16)] | None
    ) = None
    """The scheduler prefers nodes that match, but may choose others."""


class LabelSelector(Model):
    """Selects pods by their labels."""

    match_labels: Annotated[dict[str, _Value], Field(max_length=32)] | None = None
    """A pod must have all of these labels."""
    match_expressions: _Requirements | None = None
    """Tests of a pod's labels. The pod must pass all of them."""


class PodTerm(Model):
    """Selects pods to run near, or away from, and says what counts as near."""

    topology_key: _Key
    """A node label. Nodes with the same value of it count as one place, such as a zone."""
    label_selector: LabelSelector
    """The pods to run near, or away from."""


class PreferredPodTerm(Model):
    """A weighted preference for running near some pods, or away from them."""

    weight: _Weight
    """How much this preference counts against the others."""
    pod_affinity_term: PodTerm
    """The pods that the preference is about, and what counts as near them."""


class PodAffinity(Model):
    """Places a pod by where other pods run."""

    required_during_scheduling_ignored_during_execution: Annotated[list[PodTerm], Field(max_length=16)] | None = None
    """A pod is scheduled only where all of these terms hold."""
    preferred_during_scheduling_ignored_during_execution: (
        Annotated[list[PreferredPodTerm], Field(max_length=16)] | None
    ) = None
    """The scheduler prefers nodes where these terms hold, but may choose others."""


class Affinity(Model):
    """The scheduling constraints of a task's pod."""

    node_affinity: NodeAffinity | None = None
    """Nodes to run on."""
    pod_affinity: PodAffinity | None = None
    """Pods to run near."""
    pod_anti_affinity: PodAffinity | None = None
    """Pods to keep away from."""
