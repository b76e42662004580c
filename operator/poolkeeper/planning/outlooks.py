"""What a pool can be to each job that has other pools too."""

import math

from poolkeeper.api.pool_status import NodeCounts
from poolkeeper.api.units import UNLIMITED
from poolkeeper.jobs.offer import Offer
from poolkeeper.jobs.pool import Pool
from poolkeeper.planning.observation import Observation, whole_nodes
from poolkeeper.planning.sources import Outlook, Supply


def outlook_of(pool: Pool, seen: Observation, offer: Offer, nodes_ahead: float, is_held_up: bool) -> Outlook:
    """`nodes_ahead` are wanted by jobs that go first. `is_held_up`: nodes won't get its tasks started just now."""
    packing, nodes, running = seen.packing, seen.nodes, len(offer.running)
    per_node, limit = packing.per_node(offer.task.base_request), pool.spec.node_limit
    shares = (booked / size for booked, size in zip(seen.booked, packing.node, strict=True) if 0 < size < UNLIMITED)
    of_others = max(0, math.floor(max(shares, default=0) * per_node + 1e-9) - running)
    if not packing.jobs_share_nodes:
        of_others = max(0, nodes.usable - whole_nodes(running / per_node)) * per_node
    is_full = nodes.usable + nodes.booting >= limit

    def lanes_on(count: int) -> int:
        return running if is_held_up else max(running, count * per_node - of_others)

    def supply(counts: NodeCounts, is_short: bool) -> Supply:
        return Supply(
            expected=min((counts.usable + counts.booting) * per_node, lanes_on(nodes.usable + nodes.booting)),
            usable=min(counts.usable * per_node, lanes_on(nodes.usable)),
            busy=min((counts.usable + counts.draining) * per_node, running),
            is_short=is_short or is_held_up or is_full,
        )

    dedicated = supply(nodes.dedicated, False)
    spot = supply(nodes.spot, seen.spot_missing > 0)
    room = max(0, math.floor((limit - nodes_ahead - seen.foreign_nodes) * per_node + 1e-9))
    spot = spot._replace(busy=min(spot.busy, running - dedicated.busy))
    unbooked, taken = limit * per_node - of_others, seen.lanes_by_job.get(offer.job.uid)
    return Outlook(pool, per_node, room, unbooked, spot, dedicated, taken, seen.wave_seconds)
