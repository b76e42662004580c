"""What the host offers."""

import os

import psutil

from poolkeeper.api.units import Resources

_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ")


def gpu_ids() -> list[str] | None:
    """None if the operator was not told which devices are its own."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if visible is None else [gpu.strip() for gpu in visible.split(",") if gpu.strip() not in ("", "-1")]


def resources() -> Resources:
    return Resources((os.cpu_count() or 1) * 1000, psutil.virtual_memory().total, len(gpu_ids() or []))


def clean_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in _INHERITED if name in os.environ}
