"""The spec of an ElasticPool."""

from typing import Annotated, ClassVar, Literal, get_args

from pydantic import Field

from poolkeeper.api.azure import AzureSpec
from poolkeeper.api.google import GoogleSpec
from poolkeeper.api.kubernetes import KubernetesSpec
from poolkeeper.api.model import Model, Rule, exactly_one_of
from poolkeeper.api.storage import Storage
from poolkeeper.api.units import Bytes, Millicores, PositiveSeconds, Seconds, scalar, written

MAX_NODES = 10_000
MAX_EXPRESSION_LENGTH = 1024
CLOUD_SCALE_DOWN_AFTER = 300.0
# A higher price counts as this much, because a sum that overflows can't be written as JSON.
_HIGHEST_PRICE = 1e100

BackendName = Literal["azure", "google", "kubernetes", "local"]
_BACKENDS: tuple[BackendName, ...] = get_args(BackendName)
_STORAGE_SCHEMES = {"azure": "https", "google": "gs", "local": "file"}
_NodeCount = Annotated[int, Field(ge=0, le=MAX_NODES)]
_Cores = Annotated[float, Field(gt=0)]


class LocalSpec(Model):
    """Says how a local pool runs its tasks."""

    containers: bool = True
    """Whether a job that names an `image` runs in it, with podman or docker. With false, it runs on the host, with the
    host's programs."""


class Node(Model):
    """The resources that tasks may use on one node."""

    cpu: Millicores | None = None
    """Cores, such as 8 or 7500m. Default: the machine's, or 4 on a kubernetes pool."""
    memory: Bytes | None = None
    """Memory, such as 30Gi. Default on a local pool: the host's. Default on a cloud: the machine's, less a reserve for
    its system; but if `cpu` is set, memory is not booked. Default on a kubernetes pool: not booked."""
    gpu: Annotated[int, Field(ge=0, le=64)] | None = None
    """The number of GPUs. Default on a local pool: those in the operator's CUDA_VISIBLE_DEVICES. Default on a cloud:
    the machine's, or none if `cpu` is set. Default on a kubernetes pool: none."""


class Spot(Model):
    """Says what a pool does when spot nodes are preempted or can't be had."""

    rules: ClassVar = [
        Rule(
            "self.fallback == 'Never' || has(self.maxDedicatedNodes)",
            "maxDedicatedNodes is required with a fallback",
            "maxDedicatedNodes",
            lambda spot: spot.fallback == "Never" or spot.max_dedicated_nodes is not None,
        )
    ]

    fallback: Literal["Never", "WhenShort", "ForDeadlines"] = "Never"
    """When dedicated nodes replace spot nodes. `WhenShort`: whenever spot capacity is short. `ForDeadlines`: only as
    far as jobs' deadlines need."""
    fallback_after: Seconds = written("10m")
    """For `WhenShort`: how long spot capacity must be short before dedicated nodes are bought, and how long it must be
    back before they are released."""
    max_dedicated_nodes: _NodeCount | None = None
    """The most dedicated nodes that a fallback may buy. Required with a fallback."""
    preempted: Literal["Replace", "Shed"] = "Replace"
    """Azure: what to do about preempted nodes. `Replace` asks for working nodes in their place. `Shed` lowers the
    target until they leave."""


class StepRule(Model):
    """A rule that sets the pool's demand when its condition holds."""

    when: Annotated[str, Field(min_length=1, max_length=MAX_EXPRESSION_LENGTH)] | None = None
    """A condition, such as `allocation > 0.9`. Omitted: always."""
    demand: Annotated[float | str, scalar(minLength=1, maxLength=MAX_EXPRESSION_LENGTH)]
    """The new demand in cores: a number or an expression, such as `supply + 1`."""


class Band(Model):
    """The stepwise rules for one range of supply."""

    from_supply: Annotated[float, Field(ge=0)]
    """The band applies from this many cores of supply, inclusive, up to the next band."""
    # `rules` is taken by the base class.
    steps: Annotated[list[StepRule], Field(alias="rules", max_length=32)]
    """The band's rules. The first that matches sets demand. If none matches, demand stays as it is."""


class Scaling(Model):
    """Says how a pool decides on its size."""

    rules: ClassVar = [
        Rule(
            "!(has(self.stepwise) && has(self.formula))",
            "set stepwise or formula, not both",
            "formula",
            lambda scaling: scaling.stepwise is None or scaling.formula is None,
        ),
        Rule(
            "!has(self.stepwise) || "
            "self.stepwise.all(a, self.stepwise.exists_one(b, double(a.fromSupply) == double(b.fromSupply)))",
            "two bands have the same fromSupply",
            "stepwise",
            lambda scaling: len({band.from_supply for band in scaling.stepwise or []}) == len(scaling.stepwise or []),
        ),
    ]

    mode: Literal["Active", "Paused", "Observe"] = "Active"
    """`Active` scales the pool. `Paused` keeps its size. `Observe` shows what the operator would do, and writes nothing
    to the cloud."""
    interval: PositiveSeconds = written("10s")
    """How often the stepwise rules run."""
    scale_down_after: Seconds | None = None
    """How long demand must stay low before the pool shrinks. Default: 5m on clouds, else 0s."""
    surplus: _Cores | None = None
    """How many cores demand may stand above supply."""
    backlog: _Cores | None = None
    """How many cores demand may stand below supply."""
    stepwise: Annotated[list[Band], Field(min_length=1, max_length=32)] | None = None
    """Rules that set demand, in bands by supply. Omitted: demand follows queued and running work."""
    formula: Annotated[str, Field(min_length=1, max_length=8192)] | None = None
    """Azure: your own autoscale formula, in place of the generated one."""


class Prices(Model):
    """The hourly prices of a pool's nodes, in any currency."""

    spot: Annotated[float, Field(ge=0)]
    """The price of one spot node for an hour."""
    dedicated: Annotated[float, Field(ge=0)]
    """The price of one dedicated node for an hour."""

    def of_node(self, spot: bool) -> float:
        return min(self.spot if spot else self.dedicated, _HIGHEST_PRICE)


def _needs_scheme(backend: str, scheme: str) -> Rule:
    return Rule(
        f"!has(self.{backend}) || !has(self.storage) || "
        f"(has(self.storage.url) && self.storage.url.startsWith('{scheme}:'))",
        f"a pool with spec.{backend} needs a storage.url that starts with {scheme}://",
        "storage.url",
        lambda pool: not (getattr(pool, backend) and pool.storage) or pool.storage.has_scheme(scheme),
    )


class PoolSpec(Model):
    """Describes an ElasticPool's backend, nodes, storage and scaling."""

    rules: ClassVar = [
        exactly_one_of(*_BACKENDS),
        Rule(
            " && ".join(f"has(self.{name}) == has(oldSelf.{name})" for name in _BACKENDS),
            "the backend is immutable; create a new pool for another backend",
        ),
        Rule(
            "has(self.local) || has(self.kubernetes) || has(self.maxNodes)",
            "maxNodes is required on a cloud; set it to the most nodes that the pool may have",
            "maxNodes",
            lambda pool: pool.local or pool.kubernetes or pool.max_nodes,
        ),
        Rule(
            "self.minNodes <= (has(self.maxNodes) ? self.maxNodes : 1)",
            "minNodes must not exceed maxNodes",
            "minNodes",
            lambda pool: pool.min_nodes <= pool.node_limit,
        ),
        Rule(
            "has(self.azure) || !has(self.scaling.formula)",
            "formula is for Azure pools; remove it, or use scaling.stepwise",
            "scaling.formula",
            lambda pool: pool.azure or pool.scaling.formula is None,
        ),
        Rule(
            "!has(self.local) || !has(self.capacity) || self.capacity == 'Dedicated'",
            "a local pool has no spot capacity; remove capacity",
            "capacity",
            lambda pool: not pool.local or pool.capacity != "Spot",
        ),
        Rule(
            "self.spot.fallback == 'Never' || !(has(self.local) || has(self.scaling.formula) || "
            "(has(self.capacity) && self.capacity == 'Dedicated') || "
            "(has(self.google) && has(self.google.instanceTemplate)))",
            "a fallback needs Spot capacity on a cloud, without scaling.formula or an instance template",
            "spot.fallback",
            lambda pool: (
                pool.spot.fallback == "Never"
                or (pool.on_spot and not pool.scaling.formula and not (pool.google and pool.google.instance_template))
            ),
        ),
        Rule(
            "!has(self.kubernetes) || has(self.kubernetes.spot) || !has(self.capacity) || self.capacity == 'Dedicated'",
            "Spot capacity needs kubernetes.spot, which says where the spot nodes are",
            "capacity",
            lambda pool: not pool.kubernetes or pool.kubernetes.spot or pool.capacity != "Spot",
        ),
        Rule(
            "!has(self.kubernetes) || self.spot.fallback == 'Never' || "
            "(has(self.kubernetes.spot) && has(self.kubernetes.dedicated))",
            "a fallback needs both kubernetes.spot and kubernetes.dedicated",
            "spot.fallback",
            lambda pool: (
                not pool.kubernetes
                or pool.spot.fallback == "Never"
                or (pool.kubernetes.spot and pool.kubernetes.dedicated)
            ),
        ),
        Rule(
            "has(self.azure) || has(self.google) || !has(self.storage) || !has(self.storage.mountOptions) || "
            "size(self.storage.mountOptions) == 0",
            "mountOptions is only for Azure and Google pools; remove it",
            "storage.mountOptions",
            lambda pool: bool(pool.azure or pool.google or not (pool.storage and pool.storage.mount_options)),
        ),
        Rule(
            "!has(self.storage) || has(self.kubernetes) == has(self.storage.persistentVolumeClaim)",
            "a kubernetes pool's storage needs a persistentVolumeClaim; other pools can't have one, and take a url",
            "storage",
            lambda pool: not pool.storage or bool(pool.kubernetes) == bool(pool.storage.persistent_volume_claim),
        ),
        Rule(
            "!has(self.kubernetes) || !has(self.storage) || !has(self.storage.url) || "
            "!self.storage.url.startsWith('file:')",
            "with a persistentVolumeClaim, url can't be file://; "
            "omit it, or name the bucket or container behind the volume",
            "storage.url",
            lambda pool: not (pool.kubernetes and pool.storage and pool.storage.has_scheme("file")),
        ),
        Rule(
            "!has(self.spot.maxDedicatedNodes) || !has(self.maxNodes) || self.spot.maxDedicatedNodes <= self.maxNodes",
            "maxDedicatedNodes must not exceed maxNodes",
            "spot.maxDedicatedNodes",
            lambda pool: (pool.spot.max_dedicated_nodes or 0) <= pool.node_limit,
        ),
        Rule(
            "!has(self.local) || !has(self.limitMemory) || !self.limitMemory",
            "a local pool can't limit its tasks' memory; remove limitMemory",
            "limitMemory",
            lambda pool: not (pool.local and pool.limit_memory),
        ),
        *(_needs_scheme(backend, scheme) for backend, scheme in _STORAGE_SCHEMES.items()),
    ]

    azure: AzureSpec | None = None
    """Run tasks in an Azure Batch pool, which the operator creates or adopts."""
    google: GoogleSpec | None = None
    """Run tasks on Google Batch, within a share of a project's regional quota."""
    kubernetes: KubernetesSpec | None = None
    """Run tasks as pods in the pool's namespace, within a budget of `node` times `maxNodes`. `kubernetes: {}` is
    enough."""
    local: LocalSpec | None = None
    """Run tasks on the operator's own machine. `local: {}` is enough."""
    node: Node | None = None
    """The resources that tasks may use on one node. Omit it where the machine type or the cloud gives the size."""
    limit_memory: bool | None = None
    """Limit each container to the memory that its task booked, and kill the container if it takes more. Default: on for
    kubernetes pools, and off for others."""
    storage: Storage | None = None
    """One place for the pool's data, which tasks find at TASK_STORAGE. Default on a local pool: a folder of the state
    directory."""
    show_failed_output: bool | None = None
    """Whether a job's status shows the last lines of its failed tries. Default: on."""
    min_nodes: _NodeCount = 0
    """The fewest nodes that the pool keeps."""
    max_nodes: Annotated[int, Field(ge=1, le=MAX_NODES)] | None = None
    """The most nodes that the pool may have, spot and dedicated together, not counting preempted ones. Required on
    clouds. Default elsewhere: 1."""
    capacity: Literal["Spot", "Dedicated"] | None = None
    """Whether the pool uses spot or dedicated nodes. Default: Spot on clouds and with `kubernetes.spot`, and otherwise
    Dedicated."""
    spot: Spot = Spot()
    """What to do when spot nodes are taken away."""
    scaling: Scaling = Scaling()
    """How the pool's demand is set."""
    deletion_policy: Literal["Delete", "Retain"] | None = None
    """Whether the Azure Batch pool is deleted with this resource. Default: Retain if it was adopted, else Delete."""
    prices: Prices | None = None
    """Your node prices. They are used to show spend and saving, to choose among a job's pools, and for a job's
    `maxCost`. Default on a cloud: its list prices in US dollars, which are looked up daily."""

    @property
    def backend(self) -> BackendName:
        return next(name for name in _BACKENDS if getattr(self, name) is not None)

    @property
    def node_limit(self) -> int:
        return self.max_nodes or 1

    @property
    def on_spot(self) -> bool:
        if self.capacity == "Dedicated":
            return False
        if self.kubernetes:
            return self.kubernetes.spot is not None
        return self.local is None

    @property
    def dedicated_limit(self) -> int:
        """The most dedicated nodes that the pool may have."""
        if not self.on_spot:
            return self.node_limit
        if self.spot.fallback == "Never":
            return 0
        return self.spot.max_dedicated_nodes or 0

    def node_price(self, spot: bool) -> float | None:
        return self.prices.of_node(spot) if self.prices else None

    def with_list_prices(self, spot: float | None, dedicated: float) -> "PoolSpec":
        """Stated prices win. A spot pool whose list has no spot price stays without prices."""
        if self.prices or (spot is None and self.on_spot):
            return self
        prices = Prices(spot=dedicated if spot is None else spot, dedicated=dedicated)
        return self.model_copy(update={"prices": prices})

    @property
    def scale_down_after(self) -> float:
        """`scaling.scaleDownAfter` in seconds, with the default of a cloud pool filled in."""
        return CLOUD_SCALE_DOWN_AFTER if self.scaling.scale_down_after is None else self.scaling.scale_down_after
