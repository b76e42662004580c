"""What a backend gives when asked for a task's output."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Output:
    stdout: bytes = b""
    stderr: bytes = b""
    # If it can't be reached from here: why not, and the command that does reach it.
    obstacle: str = ""
    command: str = ""


@dataclass(frozen=True)
class TaskAddress:
    namespace: str
    job_name: str
    job_uid: str
    rerun: int
    index: int
    # None: the latest.
    attempt: int | None
