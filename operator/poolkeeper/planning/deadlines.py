"""The nodes that the deadlines of one pool's jobs need together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from poolkeeper.api.pool import PoolSpec
from poolkeeper.jobs.offer import Offer
from poolkeeper.jobs.pool import Pool
from poolkeeper.planning.fallback import Cover
from poolkeeper.planning.observation import Observation, whole_nodes
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.prospects import Forecast, Judgement, Judgements, Means, Need, Prospects, spot_price

# Spot must have been back for this many boot times before dedicated nodes go.
HANDOVER_BOOTS = 0.5


@dataclass
class Plan:
    # Working nodes to keep, of any capacity.
    nodes: int = 0
    # How many must be dedicated even if spot is there, and how many of the pool's nodes may not be spot.
    dedicated: int = 0
    barred_from_spot: int = 0
    forecasts: dict[str, Forecast] = field(default_factory=dict)


def _means_in(pool: Pool, seen: Observation, offer: Offer, cover: Cover, pace: Pace, now: float) -> Means:
    spec, per_node = pool.spec, seen.packing.per_node(offer.task.base_request)
    limits, boot = (spec.node_limit, spec.dedicated_limit), pace.boot_in(pool.status)
    means = Means(per_node, *limits, cover.dedicated, spot_price(spec), 2 * pace.reaction, boot, seen.wave_seconds)
    return means._replace(short_for=cover.short_for(now))


def plan(
    pool: Pool, seen: Observation, offers: Sequence[Offer], cover: Cover, known: Judgements, pace: Pace, now: float
) -> Plan:
    """`offers` are in rank order. `spread.py` plans for a job that has several pools."""
    result, ahead = Plan(), (0.0, 0.0)
    last = max(
        (place for place, offer in enumerate(offers) if offer.spec.finish_within and not offer.portion), default=-1
    )
    known.keep_only(offers[: last + 1])
    for place, offer in enumerate(offers[: last + 1]):
        terms = (id(pool.spec), place, last, cover.dedicated > 0, seen.spot_missing > 0, seen.nodes.usable > 0)
        means = _means_in(pool, seen, offer, cover, pace, now)
        need, forecast, work = known.of(offer, terms, now, partial(_judge, pool, seen, offer, means, ahead, now))
        nodes = offer.lanes / means.per_node
        if forecast:
            result.forecasts[offer.job.uid] = forecast
            _provide(result, pool.spec, seen, offer, need, whole_nodes(ahead[1] + nodes))
        if work:
            ahead = (ahead[0] + work.node_seconds, ahead[1] + nodes)
    return result


def _judge(
    pool: Pool, seen: Observation, offer: Offer, means: Means, ahead: tuple[float, float], now: float
) -> Judgement:
    prospects, deadline = Prospects(offer, means, now, ahead), offer.deadline
    if deadline is None or offer.portion:
        return Judgement(work=prospects.work())
    may_buy = pool.spec.spot.fallback == "ForDeadlines" and pool.spec.dedicated_limit > 0 and offer.lanes
    need = prospects.need(deadline) if may_buy else Need()
    return Judgement(need, _forecast(pool, seen, prospects, deadline, means.boot), prospects.work())


def _provide(result: Plan, spec: PoolSpec, seen: Observation, offer: Offer, need: Need, usable: int) -> None:
    """`usable` is how many nodes the job and those before it can use."""
    result.nodes, most = max(result.nodes, need.nodes), min(usable, spec.node_limit)
    if need.spot < most:
        # Tasks that already run on spot stay there, so nodes bought for them would stand idle.
        on_spot = seen.nodes.spot.usable + seen.nodes.spot.draining if offer.running else 0
        dedicated = max(0, min(need.nodes - int(need.spot), usable - on_spot, spec.dedicated_limit))
        result.dedicated = max(result.dedicated, dedicated)
        barred = min(most - int(need.spot), spec.dedicated_limit)
        result.barred_from_spot = max(result.barred_from_spot, barred)


def _forecast(pool: Pool, seen: Observation, prospects: Prospects, deadline: float, boot: float) -> Forecast:
    spec = pool.spec
    spot = seen.nodes.spot.usable + seen.nodes.spot.booting if seen.spot_missing else spec.node_limit
    nodes = min(spec.node_limit, spot + spec.dedicated_limit)
    unaided = max(spot, seen.nodes.usable) if spec.spot.fallback == "ForDeadlines" else nodes
    return prospects.forecast(deadline, nodes, unaided, boot if pool.traits.boots and not seen.nodes.usable else 0)
