"""How a pool looks to one job that has several."""

import pytest

from poolkeeper.planning.slot_sources import NodesOfOthers, pool_view
from tests.support.builders import make_job, make_pool, observed


@pytest.mark.parametrize("ordered_by_others", [0, 0.5, 1])
def test_where_a_backend_knows_which_tasks_are_on_spot_the_orders_of_other_jobs_change_nothing(ordered_by_others):
    pool = make_pool("azure")
    snapshot = make_job(8).whole_snapshot()
    seen = observed(pool, dedicated=1, spot=1, dedicated_tasks_by_job={snapshot.job.uid: 2})
    others = NodesOfOthers(reserved=0, spot=0, dedicated=0, ordered=ordered_by_others, needed_later=0)
    view = pool_view(pool, seen, snapshot, running=3, others=others, is_held_up=False)
    assert (view.spot.busy, view.dedicated.busy) == (1, 2)
