from benchmarks import admission
from tests.support.shared_data import shared_data


def test_wide_jobs_wait_less_than_under_first_fit_and_narrow_ones_less_than_under_fifo():
    log = admission.read_log(shared_data("workloads/NASA-iPSC-1993-3.1-cln.swf.gz"))
    first_fit, fifo, ours = (
        admission.summarise(log, admission.replay(log, policy()))
        for policy in (admission.FirstFit, admission.StrictFifo, admission.Poolkeeper)
    )
    assert ours[0] < first_fit[0]
    assert ours[1] < fifo[1]
