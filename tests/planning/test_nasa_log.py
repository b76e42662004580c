import pytest

from benchmarks import admission
from tests.support.shared_data import shared_data


@pytest.mark.long
def test_wide_jobs_wait_less_than_under_first_fit_and_narrow_ones_less_than_under_fifo():
    log = admission.read_log(shared_data("workloads/NASA-iPSC-1993-3.1-cln.swf.gz"))
    first_fit, fifo, ours = (
        admission.summarise(log, admission.replay(log, policy()))
        for policy in (admission.FirstFit, admission.StrictFifo, admission.Poolkeeper)
    )
    assert ours[0] < first_fit[0]
    assert ours[1] < fifo[1]


@pytest.mark.long
def test_with_estimates_narrow_jobs_wait_under_12_hours_and_the_widest_under_100():
    log = admission.read_log(shared_data("workloads/NASA-iPSC-1993-3.1-cln.swf.gz"))
    widest, narrow, _ = admission.summarise(log, admission.replay(log, admission.Poolkeeper(lambda true: 2 * true)))
    assert narrow <= 12 and widest <= 100
