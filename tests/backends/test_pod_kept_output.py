import random

from poolkeeper.backends.kubernetes.kept_output import CUT, MOST_LINES, KeptOutput, log_tail_of, unpacked
from poolkeeper.backends.kubernetes.output import PodOutputReader
from poolkeeper.backends.output import TryAddress
from poolkeeper.jobs.snapshot import JobRef
from tests.support.config_maps import ConfigMaps

JOB = JobRef("lab", "job", "uid", 0)


def test_the_end_of_a_long_log_is_kept_masked_and_marked():
    log = b"".join(b"T%d line %d hush\n" % (number, number) for number in range(MOST_LINES + 1))
    ending = log_tail_of(log, ("hush",))
    assert ending.startswith(CUT + b"T1 line 1 [hidden]\n") and b"hush" not in ending
    assert log_tail_of(b"T0 short", ()) == b"T0 short"


async def test_successes_push_out_no_failure_and_the_pages_stay_few_through_restarts():
    api, noise = ConfigMaps(), random.Random(1)
    await KeptOutput(api, "lab", "uid").add({"uid": "uid"}, {TryAddress(JOB, 0, 1): b"T0 why"}, failed=True)
    for task in range(1, 100):
        await KeptOutput(api, "lab", "uid").add(
            {"uid": "uid"}, {TryAddress(JOB, task, 1): noise.randbytes(40_000)}, failed=False
        )
    (kept,) = (await KeptOutput(api, "lab", "uid").read_all()).values()
    assert unpacked(kept.pop((0, 1))) == b"T0 why"
    assert sorted(task for task, _ in kept) == list(range(85, 100))
    assert len(api.bodies) == 9
    await KeptOutput(api, "lab", "uid").erase()
    assert not api.bodies


async def test_a_lost_runs_output_is_kept_apart_and_a_user_gets_the_latest_run_of_a_number():
    api, lost, new = ConfigMaps(), JOB._replace(rerun=1, began=1000), JOB._replace(rerun=1, began=2000)
    log_tails = {
        TryAddress(lost, 0, 1): b"T0 lost",
        TryAddress(lost, 0, 2): b"T0 lost",
        TryAddress(new, 0, 1): b"T0 new",
    }
    await KeptOutput(api, "lab", "uid").add({"uid": "uid"}, log_tails, failed=True)
    output = await PodOutputReader(api).find(JOB._replace(rerun=1), 0, None)
    assert [chunk.content async for chunk in output.read_new()] == [b"new"]
