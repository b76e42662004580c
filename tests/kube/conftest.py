import contextlib
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from poolkeeper.kube.connection import Connection
from poolkeeper.kube.login import KubeLogin


@pytest.fixture
async def connect_to_server(tmp_path):
    """Opens a real connection to a server on loopback that gives every request the same answer."""
    async with contextlib.AsyncExitStack() as stack:

        async def connect(status, body=b""):
            async def answer(_):
                return web.Response(status=status, body=body)

            server = await stack.enter_async_context(RawTestServer(answer))
            kubeconfig = {
                "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
                "users": [{"name": "test", "user": {"token": "token"}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                "current-context": "test",
            }
            (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
            connection = await Connection.open(KubeLogin(kubeconfig=str(tmp_path / "kubeconfig")))
            stack.push_async_callback(connection.aclose)
            return connection

        yield connect
