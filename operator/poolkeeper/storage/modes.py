"""Decides which files are executable."""

import stat

# The umask narrows both of these modes.
PLAIN_MODE = 0o666
EXECUTABLE_MODE = 0o777
_PROGRAM_STARTS = (b"#!", b"\x7fELF")
PROGRAM_START_BYTES = max(map(len, _PROGRAM_STARTS))


def is_executable(mode: int) -> bool:
    return bool(mode & stat.S_IXUSR)


def guess_mode(first_bytes: bytes) -> int:
    """Guesses the mode of a file whose mode was not kept, such as one that a task wrote through a bucket mount."""
    return EXECUTABLE_MODE if first_bytes.startswith(_PROGRAM_STARTS) else PLAIN_MODE


def with_run_bits(mode: int, executable: bool) -> int:
    """Returns `mode` with its execute bits set or cleared. Whoever may read an executable file may run it."""
    if executable:
        return mode | stat.S_IXUSR | (mode & 0o444) >> 2
    return mode & ~0o111
