"""A TCP relay in front of the API server, whose open connections can be cut or go silent."""

import asyncio
import contextlib
from urllib.parse import urlsplit

import yaml


class Proxy:
    def __init__(self, control_plane, kubeconfig):
        self._control_plane, self.kubeconfig = control_plane, kubeconfig
        self._writers, self._silenced = set(), set()
        self.silence_new = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        token = yaml.safe_load(self._control_plane.kubeconfig.read_text())["users"][0]["user"]["token"]
        url = f"https://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._control_plane.write_kubeconfig(self.kubeconfig, token, url)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    def silence(self):
        self._silenced = set(self._writers)

    async def _relay(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", urlsplit(self._control_plane.url).port)
            await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))

    async def _pump(self, reader, writer):
        self._writers.add(writer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                if writer not in self._silenced and not self.silence_new:
                    writer.write(data)
                    await writer.drain()
        self._writers.discard(writer)
