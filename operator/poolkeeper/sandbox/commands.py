"""Runs an emulated task's command on the host."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path


async def run_command(argv: Sequence[str], env: Mapping[str, str], folder: Path) -> int:
    """Return the exit code as a shell would. Output goes to stdout.txt and stderr.txt in `folder`.

    Cancelling ends the command with its children. A command that can't start raises OSError.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "stdout.txt").open("wb") as stdout, (folder / "stderr.txt").open("wb") as stderr:
        process = await asyncio.create_subprocess_exec(
            *argv,
            env={"PATH": os.environ.get("PATH", os.defpath), **env},
            cwd=folder,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        code = await process.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
    return code if code >= 0 else 128 - code
