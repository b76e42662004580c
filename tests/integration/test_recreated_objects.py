"""The client and ConfigMap writes, when an object is not the one that was read. No operator is needed."""

import pytest

from poolkeeper.api import names
from poolkeeper.client import Problem
from poolkeeper.controller.cluster import Ref
from tests.support.cluster import JOB, Namespace


async def test_a_watch_does_not_report_a_namesakes_end(sandbox):
    kube = await Namespace(sandbox, "namesakes").open()
    await kube.job(pool="none")
    async with kube.client() as client:
        by_name = client.watch("job")
        first = await anext(by_name)
        await kube.delete(JOB, "job")
        await kube.job(pool="none")
        for watch in (by_name, client.watch(first)):
            with pytest.raises(Problem, match="another job has its name"):
                await anext(watch)
    await kube.empty()


async def test_a_late_write_does_not_undo_a_config_map(sandbox):
    kube = await Namespace(sandbox, "late-writes").open()
    owner = Ref(names.JOB_KIND, kube.name, "job", "uid")
    async with kube.client() as client:
        cluster = client.access.cluster
        first = await cluster.replace_config_map(owner, "ledger", {"key": b"1"}, None)
        assert await cluster.replace_config_map(owner, "ledger", {"key": b"2"}, first)
        for version in (None, first):
            assert await cluster.replace_config_map(owner, "ledger", {"key": b"late"}, version) is None
        assert (await cluster.read_config_map(kube.name, "ledger")).values == {"key": b"2"}
        await cluster.delete_config_map(kube.name, "ledger")
        assert await cluster.replace_config_map(owner, "ledger", {"key": b"late"}, first) is None
