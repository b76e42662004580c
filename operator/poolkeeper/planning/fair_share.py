"""Shares a pool among the owners of its jobs.

An owner's recent use decides two things. It gives the owner a standing, which orders the queue. It also gives the owner
a fair number of slots, which keeps that order from handing the whole pool back and forth: each handover between tasks
of different sizes leaves cores idle.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, TypeVar

from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.packing import Packing

Key = TypeVar("Key")

# Use counts half as much after this many seconds.
HALF_LIFE = 6 * 3600.0
# Fair slots are chosen so that the owners' use would be level after this many seconds. A wave lasts half as long, so
# what is decided now has taken effect before it could overshoot.
_LEVEL_WITHIN = 2 * 3600.0
# An owner's standing changes only when its use has grown by this factor, so the queue is seldom sorted again.
_STANDING_STEP = 1.05
_ROUNDING = 1e-6


class RecentUse(NamedTuple):
    """An owner's decaying account of core-seconds, as it stood at one time."""

    core_seconds: float = 0.0
    at: float = 0.0

    def value(self, now: float) -> float:
        return self.core_seconds * math.exp2(min(0.0, self.at - now) / HALF_LIFE)

    def plus(self, core_seconds: float, now: float) -> "RecentUse":
        return RecentUse(max(0.0, self.value(now) + core_seconds), now)

    def level(self, now: float) -> float:
        """Orders accounts as `value` does, but stays the same while they only decay."""
        if self.value(now) < 1:
            return -math.inf
        return math.floor((math.log2(self.core_seconds) + self.at / HALF_LIFE) / math.log2(_STANDING_STEP))


class Claim(NamedTuple):
    """What one party wants of something that is divided."""

    wanted: float
    weight: float = 1.0
    # The party gets nothing until the others have this much for each unit of their weight.
    head_start: float = 0.0


def divide(total: float, claims: Mapping[Key, Claim]) -> dict[Key, float]:
    """Raise all parties' parts together, by weight, until `total` is gone. What one doesn't want goes to the rest."""
    steps = []
    for claim in claims.values():
        steps.append((claim.head_start, claim.weight))
        steps.append((claim.head_start + min(claim.wanted, total) / claim.weight, -claim.weight))
    level = rising_weight = given = 0.0
    for next_level, change in sorted(steps):
        more = rising_weight * (next_level - level)
        if more > 0 and given + more >= total:
            level += (total - given) / rising_weight
            break
        given += more
        level = next_level
        rising_weight += change
    return {
        key: min(claim.wanted, total, max(0.0, level - claim.head_start) * claim.weight)
        for key, claim in claims.items()
    }


class SlotClaim(NamedTuple):
    """The slots that one job wants in one pool."""

    uid: str
    # See `Standing.owner`.
    owner: int
    priority: int
    slots: int
    per_node: int
    nodes: float

    @classmethod
    def of(cls, snapshot: JobSnapshot, packing: Packing, slots: int) -> "SlotClaim":
        per_node = packing.per_node(snapshot.task.base_request)
        nodes = slots / per_node if packing.jobs_share_nodes else math.ceil(slots / per_node)
        return cls(snapshot.job.uid, snapshot.owner, snapshot.spec.priority, slots, per_node, nodes)


def fair_slots(
    claims: Sequence[SlotClaim], nodes: float, cores_a_node: float, use_by_owner: Mapping[int, float]
) -> dict[str, int]:
    """Return the fair slots by job uid, for the jobs that need a limit.

    `claims` are in rank order, and `use_by_owner` has each owner's recent core-seconds.
    """
    slots_by_job: dict[str, int] = {}
    nodes_left = nodes
    for _, group in groupby(claims, key=attrgetter("priority")):
        equals = list(group)
        if slots_by_job:
            # A lower priority must not slip into the slots that the limits above leave free for a moment.
            slots_by_job |= {claim.uid: 0 for claim in equals}
            continue
        wanted: dict[int, float] = {}
        for claim in equals:
            wanted[claim.owner] = wanted.get(claim.owner, 0.0) + claim.nodes
        if len(wanted) > 1 and 0 < nodes_left < sum(wanted.values()):
            by_owner = {
                owner: Claim(owner_nodes, head_start=use_by_owner.get(owner, 0.0) / cores_a_node / _LEVEL_WITHIN)
                for owner, owner_nodes in wanted.items()
            }
            slots_by_job = _slots_of_jobs(equals, divide(nodes_left, by_owner))
        nodes_left -= sum(wanted.values())
    return slots_by_job


def _slots_of_jobs(claims: Sequence[SlotClaim], nodes_by_owner: dict[int, float]) -> dict[str, int]:
    """Give each owner's nodes to its jobs in order. Rounding up leaves no part of the pool unclaimed."""
    slots_by_job = {}
    for claim in claims:
        slots = 0
        if (nodes := nodes_by_owner[claim.owner]) > 0:
            slots = min(claim.slots, math.ceil(nodes * claim.per_node - _ROUNDING))
            nodes_by_owner[claim.owner] -= claim.nodes * slots / claim.slots
        slots_by_job[claim.uid] = slots
    return slots_by_job
