"""The status of an adopted Azure pool, as commit d035fb1 stored it, and later fields. Never change the sample."""

import json
from pathlib import Path

from poolkeeper.api.pool_status import PoolStatus

STORED = json.loads((Path(__file__).parent / "pool-status-1.json").read_text())


def test_every_field_is_read_and_written_back_unchanged():
    assert PoolStatus.model_validate(STORED).model_dump(mode="json", exclude_unset=True) == STORED


def test_what_a_restart_needs_has_kept_its_meaning():
    status = PoolStatus.model_validate(STORED)
    assert (status.demand, status.applied_demand, status.target_nodes, status.nodes.spot.usable) == (4, 4, 1, 1)
    assert (status.cost.spend, status.cost.saving) == (0.000061, 0.000243)
    original = status.azure.original
    assert (status.azure.pool_id, original.formula, original.interval) == (
        "pool",
        "$TargetLowPriorityNodes = 0;",
        "PT10M",
    )
    assert [(each.type, each.status) for each in status.conditions] == [("Ready", "True")]


def test_the_account_that_a_restart_goes_on_from():
    counted = {"meteredAt": "2027-01-04T00:00:00Z", "spotNodes": 2, "dedicatedNodes": 1, "minNodes": 1}
    cost = {"spend": 9.0, "saving": 4.0, "own": 1.0, "recentJobs": {"uid": {"cost": 8.0, "nodes": 2.0}}} | counted
    stored = STORED | {"cost": cost, "surplusSince": "2027-01-04T00:00:00Z"}
    assert PoolStatus.model_validate(stored).model_dump(mode="json", exclude_unset=True) == stored
