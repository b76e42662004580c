"""Runs an emulated task's command on the host."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The grace period between SIGTERM and SIGKILL, in real time.
SECONDS_AFTER_WARNING = 2
_WAITERS = ThreadPoolExecutor(max_workers=2**16, thread_name_prefix="command")


async def run_command(
    argv: Sequence[str], env: Mapping[str, str], folder: Path, send_sigterm: asyncio.Event | None = None
) -> int:
    """Return the exit code as a shell would. Output goes to stdout.txt and stderr.txt in `folder`.

    Cancelling ends the command with its children. Setting `send_sigterm` sends them SIGTERM.
    A command that can't start raises OSError.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "stdout.txt").open("wb") as stdout, (folder / "stderr.txt").open("wb") as stderr:
        # If asyncio's subprocess is cancelled while it spawns, it kills the process but not its children. So use Popen.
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
    warning = None
    if send_sigterm:
        warning = asyncio.create_task(_terminate_when_warned(send_sigterm, process.pid))
    try:
        code = await asyncio.shield(ended)
    finally:
        if warning:
            warning.cancel()
        _signal_group(process.pid, signal.SIGKILL)
        await ended
    killed_by_signal = code < 0
    return 128 - code if killed_by_signal else code


async def _terminate_when_warned(send_sigterm: asyncio.Event, group: int) -> None:
    await send_sigterm.wait()
    _signal_group(group, signal.SIGTERM)


def _signal_group(group: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
