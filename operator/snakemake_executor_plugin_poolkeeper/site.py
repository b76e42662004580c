"""Where tasks run: what the pool can do, and how its tasks reach this machine's files."""

import os
import shlex
import socket
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError


@dataclass(frozen=True)
class Node:
    """The resources that tasks may use on one node of the pool."""

    cpu: float
    # Bytes. None if the pool doesn't book memory.
    memory: int | None
    gpus: int

    @property
    def cores(self) -> int:
        """The number of whole cores, and at least one, for Snakemake's `threads`."""
        return max(int(self.cpu), 1)


@dataclass(frozen=True)
class Site:
    """What the plugin knows about the chosen pool, and about where this machine has the pool's storage."""

    pool: str
    node: Node
    is_local: bool
    is_this_host: bool
    runs_containers: bool
    books_disk: bool
    # Whether a node's disk is made as large as its tasks ask.
    sizes_disk: bool
    # Where this machine has the pool's storage. None if tasks see files under this machine's own paths.
    mount: Path | None
    may_create_secrets: bool
    # Whether a local pool runs a task in a container if the workflow names an image for it.
    runs_named_images: bool = False
    # The folders of this machine that such a container gets, under their own paths.
    host_folders: tuple[str, ...] = ()

    @classmethod
    def of(cls, pool: Mapping[str, Any], mount: str | None, shares_files: bool, may_create_secrets: bool) -> "Site":
        name = pool["metadata"]["name"]
        spec = pool["spec"]
        is_local = "local" in spec
        if mount and not os.path.isdir(mount):
            raise WorkflowError(f"--poolkeeper-mount names {mount}, which is not a folder")
        if shares_files and not is_local and not (mount and "storage" in spec):
            need = "say where this machine has it" if "storage" in spec else "set its spec.storage, and mount that here"
            raise WorkflowError(
                f"tasks of pool {name} share files only through its storage: {need} with --poolkeeper-mount. "
                "Or use a storage plugin, with --shared-fs-usage none"
            )
        status = pool.get("status", {})
        if not (node := status.get("node")):
            raise WorkflowError(f"the size of a node of pool {name} is not known: {why_not_ready(pool)}")
        host = status.get("localStorage", {}).get("host")
        return cls(
            pool=name,
            node=Node(node["cpu"], node.get("memory"), node.get("gpu", 0)),
            is_local=is_local,
            is_this_host=is_local and host == socket.gethostname(),
            runs_containers=not is_local and spec.get("azure", {}).get("containers", {}).get("enabled", True),
            books_disk="google" in spec or "kubernetes" in spec,
            sizes_disk="google" in spec,
            mount=Path(os.path.abspath(mount)) if mount else None,
            may_create_secrets=may_create_secrets,
            runs_named_images=is_local and spec["local"].get("containers", True),
        )

    def in_container(self, folders: Iterable[str]) -> "Site":
        """A container on a local pool is like another machine, except that it has these folders."""
        host_folders = () if self.mount else tuple(sorted(set(folders)))
        return replace(self, is_this_host=False, runs_containers=True, host_folders=host_folders)

    @property
    def python(self) -> str:
        return sys.executable if self.is_this_host else "python"

    def shell_word(self, path: str | Path) -> str:
        """The shell word by which a task finds this machine's `path`."""
        if self.mount is None:
            return shlex.quote(os.path.abspath(path))
        if not self.can_see(path):
            raise WorkflowError(f"tasks can't see {path}: it is not in the pool's storage, which is at {self.mount}")
        return '"$TASK_STORAGE"/' + shlex.quote(str(Path(path).resolve().relative_to(self.mount.resolve())))

    def can_see(self, path: str | Path) -> bool:
        return self.mount is None or Path(path).resolve().is_relative_to(self.mount.resolve())

    @property
    def mount_paths(self) -> list[str]:
        """The paths that lead to the pool's storage on this machine, but not in a task."""
        return [] if self.mount is None else [str(self.mount), str(self.mount.resolve())]

    def is_named_in(self, text: str) -> bool:
        """Whether the text holds one of `mount_paths`."""
        return any(path in text for path in self.mount_paths)


def why_not_ready(pool: Mapping[str, Any]) -> str:
    for condition in pool.get("status", {}).get("conditions", []):
        if condition["type"] == "Ready":
            return f"{condition['reason']}: {condition.get('message', '')}. Try again when the pool is Ready"
    return "no operator has taken it up. Start one, and try again"
