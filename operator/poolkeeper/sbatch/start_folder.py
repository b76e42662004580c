"""Decides in which folder a script starts, so that what it writes there is kept."""

import os
import socket
from collections.abc import Sequence
from typing import Literal, NamedTuple

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.storage import ON_POOL
from poolkeeper.jobs.pool import Pool
from poolkeeper.storage.store import normal_path


class StartFolder(NamedTuple):
    """A folder of this machine, a folder of the pools' storage, or each task's own folder for `outputs`."""

    kind: Literal["host", "storage", "outputs"]
    path: str = ""


def pool_of(chdir: str | None) -> str | None:
    """The pool that a --chdir of the form POOL:path names."""
    on_pool = ON_POOL.fullmatch(chdir or "")
    return on_pool["pool"] if on_pool else None


def is_this_machine(pool: Pool) -> bool:
    storage = pool.status.local_storage
    return bool(pool.spec.local and storage and storage.host == socket.gethostname() and os.path.isdir(storage.path))


def choose(chdir: str | None, pools: Sequence[Pool], has_outputs: bool) -> StartFolder:
    if on_pool := ON_POOL.fullmatch(chdir or ""):
        _require_one_storage(on_pool["pool"], pools)
        return StartFolder("storage", normal_path(on_pool["path"]))
    elsewhere = next((pool for pool in pools if not is_this_machine(pool)), None)
    if elsewhere is None:
        folder = os.path.abspath(chdir or ".")
        if not os.path.isdir(folder):
            raise Problem(Reason.INVALID_SPEC, f"the script can't start in {folder}, which is not a folder")
        return StartFolder("host", folder)
    if has_outputs and chdir in (None, ".", "./"):
        return StartFolder("outputs")
    if elsewhere.spec.local and elsewhere.status.local_storage is None:
        raise Problem(Reason.POOL_NOT_READY, f"pool {elsewhere.name} is not ready; see poolkeeper list --pools")
    cause = f"the folder {chdir} isn't there" if chdir else "what the script writes would vanish"
    raise Problem(
        Reason.INVALID_SPEC,
        f"pool {elsewhere.name} runs on other machines, so {cause}. Start it in a folder of the pool's storage with "
        f"--chdir {elsewhere.name}:FOLDER, or send its inputs with --files and keep its results with --outputs FOLDER",
    )


def _require_one_storage(named: str, pools: Sequence[Pool]) -> None:
    chosen = next((pool for pool in pools if pool.name == named), None)
    if chosen is None:
        raise Problem(Reason.INVALID_SPEC, f"--chdir names the pool {named}, in which the job doesn't run")
    if not chosen.has_storage:
        raise Problem(Reason.STORAGE_UNUSABLE, f"pool {named} has no storage to start in; set its spec.storage")
    for pool in pools:
        if set(pool.storage_names).isdisjoint(chosen.storage_names):
            message = f"pools {named} and {pool.name} have different storage, so --chdir isn't one folder"
            raise Problem(Reason.STORAGE_DIFFERS, message)
