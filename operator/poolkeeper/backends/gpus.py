"""Gives each task on a shared VM its own GPUs.

The cloud chooses a task's VM, so the operator can't know which devices are free there. A few shell lines find out
instead: each GPU has a folder on the VM, and a task holds a lock on the folders of those it uses. The kernel drops
the locks when the task ends, however it ends.
"""

from poolkeeper.api.units import Resources
from poolkeeper.jobs.task import TaskSpec

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_ON_HOST = "/tmp/poolkeeper-gpus"
_IN_CONTAINER = "/run/poolkeeper-gpus"
_FIRST_DESCRIPTOR = 3
# A POSIX shell need not open a descriptor above 9, and each lock takes one.
_MOST_GPUS_FOR_SH = 7
# The previous task on a GPU may still be exiting.
_WAIT_SECONDS = 120


def _is_ours_to_set(task: TaskSpec, node: Resources) -> bool:
    return task.base_request.gpu < node.gpu and _VARIABLE not in task.variable_names


def variables(task: TaskSpec, node: Resources) -> dict[str, str]:
    """The environment variables that hide all GPUs from a task that booked none."""
    if _is_ours_to_set(task, node) and not task.base_request.gpu:
        return {_VARIABLE: ""}
    return {}


def must_claim(task: TaskSpec, node: Resources) -> bool:
    return _is_ours_to_set(task, node) and task.base_request.gpu > 0


def shell(task: TaskSpec, node: Resources) -> str:
    if must_claim(task, node) and task.base_request.gpu > _MOST_GPUS_FOR_SH:
        return "/bin/bash"
    return "/bin/sh"


def volumes(task: TaskSpec, node: Resources) -> list[str]:
    """The lock folders, as `docker run --volume` takes them. Docker makes the folders, so any user can lock them."""
    count = node.gpu if must_claim(task, node) else 0
    return [f"{_ON_HOST}/{gpu}:{_IN_CONTAINER}/{gpu}:ro" for gpu in range(count)]


def claim(task: TaskSpec, node: Resources, shared_folder: str) -> str:
    """Shell lines that claim the task's GPUs before its command runs. Empty if no claim is needed.

    Outside a container the locks go in `shared_folder`, a shell expression for a folder that a VM's tasks share.
    """
    if not must_claim(task, node):
        return ""
    return f"""\
if command -v flock >/dev/null; then
  _pk_locks={_IN_CONTAINER} _pk_fd={_FIRST_DESCRIPTOR} _pk_gpus= _pk_waited=0
  [ -d $_pk_locks/0 ] || _pk_locks="{shared_folder}/poolkeeper-gpus"
  while :; do
    for _pk_gpu in {" ".join(map(str, range(node.gpu)))}; do
      [ -d "$_pk_locks/$_pk_gpu" ] || mkdir -p "$_pk_locks/$_pk_gpu"
      eval "exec $_pk_fd<\\"\\$_pk_locks/$_pk_gpu\\""
      flock -n $_pk_fd || continue
      _pk_gpus=$_pk_gpus${{_pk_gpus:+,}}$_pk_gpu _pk_fd=$((_pk_fd + 1))
      [ $_pk_fd = {_FIRST_DESCRIPTOR + task.base_request.gpu} ] && break 2
    done
    [ $_pk_waited = {_WAIT_SECONDS} ] && echo "poolkeeper: other processes still hold this VM's GPUs" >&2 && exit 1
    _pk_waited=$((_pk_waited + 1))
    sleep 1
  done
  export {_VARIABLE}=$_pk_gpus
else
  echo "poolkeeper: the image has no flock, so this task shares every GPU of its VM" >&2
fi
"""
