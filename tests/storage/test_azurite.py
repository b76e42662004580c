"""Our client against a server that Microsoft wrote, so that it and the sandbox can't share a misreading."""

import base64
import hmac
import os
import random
import socket
from urllib.parse import quote, urlencode

import aiohttp
import pytest

from poolkeeper.api.conditions import Problem
from poolkeeper.client import CopyTotals, copying
from poolkeeper.sandbox.service import Service, free_ports
from poolkeeper.settings import Settings
from tests.support.cluster import eventually
from tests.support.stores import ODD_NAMES, ServedStorage, files_in, lay, listed, read
from tools import azurite

KEY = base64.b64encode(b"a made-up key" * 4).decode()
LARGE = random.Random(0).randbytes(17 * 2**20)


def account_sas(permissions):
    fields = {"sp": permissions, "ss": "b", "srt": "sco", "st": "", "se": "2999-01-01T00:00:00Z"}
    fields |= {"sip": "", "spr": "", "sv": "2021-08-06", "ses": ""}
    signed = "".join(f"{line}\n" for line in ("mystore", *fields.values()))
    signature = base64.b64encode(hmac.digest(base64.b64decode(KEY), signed.encode(), "sha256")).decode()
    return urlencode({name: value for name, value in fields.items() if value} | {"sig": signature})


@pytest.fixture(scope="module")
async def blob_endpoint(tmp_path_factory, guard_report):
    assert azurite.NODE.exists(), "run `make azurite` first"
    (port,) = free_ports(1)
    flags = ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry", "--inMemoryPersistence"]
    log = tmp_path_factory.mktemp("azurite") / "azurite.log"
    server = Service(
        [azurite.NODE, azurite.BLOB_SERVER, *flags], log, os.environ | {"AZURITE_ACCOUNTS": f"mystore:{KEY}"}
    )

    def is_listening():
        server.check()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    server.start()
    try:
        await eventually(is_listening)
        yield f"http://127.0.0.1:{port}"
    finally:
        await server.stop()


async def call_azurite(endpoint, method, path, query="", **options):
    url = f"{endpoint}/mystore/{quote(path)}?{query}&{account_sas('rwlc')}"
    async with aiohttp.request(method, url, raise_for_status=True, **options) as response:
        return await response.read()


@pytest.fixture
async def container(blob_endpoint, tmp_path):
    name = f"work-{os.urandom(4).hex()}"
    await call_azurite(blob_endpoint, "PUT", name, "restype=container")
    url = f"https://mystore.blob.core.windows.net/{name}/data"
    return ServedStorage(url, {"accountKey": KEY}, Settings(azure_storage_endpoint=blob_endpoint), tmp_path)


async def test_azurite_takes_a_folder_and_gives_it_back(container, blob_endpoint, tmp_path):
    files = {name: name.encode() for name in ODD_NAMES} | {"empty": b"", "a/large": LARGE}
    lay(tmp_path / "in", files)
    path = container.url.split("/", 3)[-1]
    for name in ("empty", "a/large"):
        (tmp_path / "in" / name).chmod(0o755)
    async with container.open() as store:

        async def cp(source, target):
            await copying.copy(copying.CopyRequest.of(source, target), store, totals := CopyTotals())
            return totals.copied_files

        assert await cp(f"{tmp_path}/in", "p:") == len(files)
        marker = {"x-ms-blob-type": "BlockBlob", "x-ms-meta-hdi_isfolder": "true"}
        await call_azurite(blob_endpoint, "PUT", f"{path}/a", headers=marker)
        assert [await cp("p:", f"{tmp_path}/out") for _ in range(2)] == [len(files), 0]
        with_marker = await store.children("")
        assert {file.path for file in with_marker.files} == {name for name in files if "/" not in name}
        assert with_marker.folders == {name.partition("/")[0] for name in files if "/" in name}
        # Some tools leave a marker without metadata.
        await call_azurite(blob_endpoint, "PUT", f"{path}/a", headers={"x-ms-blob-type": "BlockBlob"})
        assert await store.children("") == with_marker
        await cp("p:a", f"{tmp_path}/a")
        assert files_in(tmp_path / "a") == {"large": LARGE}
        assert await read(store, "a/large", 7) == LARGE[7:]
        assert await read(store, "a/large", len(LARGE)) == b""
        with pytest.raises(Problem, match="changed while"):
            await read(store, "a/large", version="0x1")
    assert files_in(tmp_path / "out") == files
    assert {name for name in files if os.access(tmp_path / "out" / name, os.X_OK)} == {"empty", "a/large"}
    assert {name: await call_azurite(blob_endpoint, "GET", f"{path}/{name}") for name in files} == files


async def test_azurite_checks_our_credentials(container):
    async with container.open(secret={"sasToken": account_sas("rwl")}) as store:
        await store.write("a", b"x")
        assert (await listed(store), await store.size("a"), await store.size("b")) == ({"a": 1}, 1, None)
    for secret in ({"sasToken": account_sas("rl")}, {"accountKey": "d3Jvbmc="}):
        async with container.open(secret=secret) as store:
            with pytest.raises(Problem, match="credentials were refused"):
                await store.write("b", b"x")


async def test_azurite_s_missing_container_is_named(container):
    container.url = "https://mystore.blob.core.windows.net/absent"
    async with container.open() as store:
        for call in (listed(store), read(store, "a"), store.write("a", b"x")):
            with pytest.raises(Problem, match="container does not exist"):
                await call


async def test_a_file_and_a_folder_never_get_one_name_in_a_bucket(container, tmp_path):
    """The service takes both, but a task's mount would show only one."""
    lay(tmp_path / "first", {"was a file": b"1", "was a folder/f": b"2"})
    lay(tmp_path / "second", {"was a file/a/f": b"3", "was a folder": b"4", "new/f": b"5"})
    async with container.open() as store:
        await copying.copy(copying.CopyRequest.of(f"{tmp_path}/first", "p:"), store, CopyTotals())
        with pytest.raises(Problem) as raised:
            await copying.copy(copying.CopyRequest.of(f"{tmp_path}/second", "p:"), store, CopyTotals())
        assert "was a file is not a folder" in str(raised.value) and "a folder has that name" in str(raised.value)
        assert set(await listed(store)) == {"was a file", "was a folder/f", "new/f"}
