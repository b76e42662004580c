"""Runs an emulated task's command on the host."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_WAITERS = ThreadPoolExecutor(max_workers=2**16, thread_name_prefix="command")


async def run_command(argv: Sequence[str], env: Mapping[str, str], folder: Path) -> int:
    """Return the exit code as a shell would. Output goes to stdout.txt and stderr.txt in `folder`.

    Cancelling ends the command with its children. A command that can't start raises OSError.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "stdout.txt").open("wb") as stdout, (folder / "stderr.txt").open("wb") as stderr:
        # Not asyncio's subprocess: cancelled while it spawns, that would kill the process and miss its children.
        process = subprocess.Popen(  # noqa: ASYNC220
            argv,
            env={"PATH": os.environ.get("PATH", os.defpath), **env},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    ended = asyncio.get_running_loop().run_in_executor(_WAITERS, process.wait)
    try:
        code = await asyncio.shield(ended)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        await ended
    return code if code >= 0 else 128 - code
