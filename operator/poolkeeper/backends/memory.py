"""Limits a container to the memory that its task booked."""

# Docker refuses a lower limit.
_LEAST_BYTES = 6 * 2**20


def limit_options(booked: int) -> list[str]:
    """The options of `docker run` for `booked` bytes. A task that booked no memory gets no limit."""
    if not booked:
        return []
    limit = str(max(booked, _LEAST_BYTES))
    return ["--memory", limit, "--memory-swap", limit]
