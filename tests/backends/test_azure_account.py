import psutil
import pytest

from poolkeeper.backends.azure.client import Login
from poolkeeper.backends.azure.sdk.client import connect
from poolkeeper.backends.provider import Context
from poolkeeper.settings import Settings
from tests.emulators.azure_support import batch_fixture  # noqa: F401
from tests.support.builders import make_pool


def client_of(emulator, certificate):
    settings = Settings(azure_batch_endpoint=emulator.endpoint, cloud_ca_file=certificate.cert_file)
    login = Login(make_pool("azure"), {"accountName": emulator.account_name, "accountKey": emulator.account_key})
    return connect(login, Context(settings))


async def test_calls_share_a_connection_since_each_idle_one_holds_a_megabyte(batch, certificate):
    async with client_of(batch.emulator, certificate) as client:
        await client.get_pool("pool")
        sockets = len(psutil.Process().net_connections())
        for _ in range(10):
            await client.get_pool("pool")
        assert len(psutil.Process().net_connections()) <= sockets


@pytest.mark.parametrize(("in_use", "calls"), [(0, 0), (2, 2), (25, 3)])
async def test_every_pool_with_nodes_is_counted_in_the_fewest_calls(batch, certificate, in_use, calls):
    emulator = batch.emulator
    for number in range(25):
        await batch.add_pool(f"Pool-{number}", targetDedicatedNodes=int(number < in_use))
    for number in range(25):
        await batch.steady(f"Pool-{number}")
    async with client_of(emulator, certificate) as client:
        snapshot = await client.snapshot()
    assert sum(nodes.dedicated.billed for nodes in snapshot.nodes.values()) == in_use
    assert emulator.calls["list_pool_node_counts"] == calls
