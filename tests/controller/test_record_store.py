import base64
import random

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.job_status import RecordPages
from poolkeeper.clock import Clock
from poolkeeper.controller.cluster import Ref
from poolkeeper.controller.record_store import MOST_ARCHIVES, archive_overflow
from poolkeeper.jobs.records import Records
from poolkeeper.simulation.cluster import MemoryCluster

JOB = Ref("ArrayJob", "default", "job", "uid")


def pages(count):
    chance = random.Random(0)
    return [base64.b64encode(chance.randbytes(6000)).decode() for _ in range(count)]


def archived(cluster):
    found = {int(key): page for data in cluster.config_maps.values() for key, page in data.values.items()}
    return [base64.b64encode(page).decode() for _, page in sorted(found.items())]


async def test_old_pages_move_to_archives_even_if_that_is_done_twice():
    cluster, stored = MemoryCluster(Clock()), RecordPages(pages=pages(300))
    for _ in range(2):
        records = Records(stored)
        await archive_overflow(cluster, JOB, "uid", records)
    assert archived(cluster) + records.pages == stored.pages
    kept = [cluster.config_maps["default", f"poolkeeper-uid-records-{number}"] for number in records.archives]
    assert {int(key) for data in kept for key in data.values} == set(range(records.first_page))
    assert 64 * 1024 < len("".join(records.pages)) <= 112 * 1024


async def test_the_archives_are_bounded():
    cluster, records = MemoryCluster(Clock()), Records(RecordPages(pages=pages(6500)))
    await archive_overflow(cluster, JOB, "uid", records)
    assert len(cluster.config_maps) == len(records.archives) == MOST_ARCHIVES
    assert max(sum(map(len, data.values.values())) for data in cluster.config_maps.values()) < 850 * 1024


async def test_the_status_stays_bounded_if_no_archive_can_be_written():
    async def refuse(*_):
        raise Problem(Reason.KUBERNETES_UNAVAILABLE, "exceeded quota")

    cluster, stored = MemoryCluster(Clock()), RecordPages(pages=pages(300))
    cluster.replace_config_map, records = refuse, Records(stored)
    await archive_overflow(cluster, JOB, "uid", records)
    assert records.pages == stored.pages[-20:]
