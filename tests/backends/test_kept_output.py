import random

from poolkeeper.backends import kube_api
from poolkeeper.backends.kubernetes.kept_output import CUT, MOST_LINES, KeptOutput, ending_of, unpacked
from poolkeeper.backends.output import TryAddress
from poolkeeper.scheduling.offer import JobRef

JOB = JobRef("lab", "job", "uid", 0)


class ConfigMaps:
    def __init__(self):
        self.bodies = {}

    async def request(self, method, path, body=None, **_):
        path = f"{path}/{body['metadata']['name']}" if method == "POST" else path
        if method != "POST" and path not in self.bodies:
            raise kube_api.ApiRefusal(kube_api.NOT_FOUND, "not found")
        if method == "DELETE":
            return self.bodies.pop(path)
        if body:
            self.bodies[path] = body | {"binaryData": dict(body["binaryData"])}
        return self.bodies[path]


def test_the_end_of_a_long_log_is_kept_masked_and_marked():
    log = b"".join(b"T%d line %d hush\n" % (number, number) for number in range(MOST_LINES + 1))
    ending = ending_of(log, ("hush",))
    assert ending.startswith(CUT + b"T1 line 1 [hidden]\n") and b"hush" not in ending
    assert ending_of(b"T0 short", ()) == b"T0 short"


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
