"""Scratch volumes on the clouds' VMs, which run containers with Docker."""

from poolkeeper.jobs.task import TaskSpec


def docker_options(task: TaskSpec) -> list[str]:
    """Each scratch volume is an anonymous volume, which is on the VM's disk and goes with its container.

    Docker lets only root write to a new volume, and no option changes that. So the task runs as root.
    """
    if not task.scratch_paths:
        return []
    options = ["--user", "0:0"]
    for path in task.scratch_paths:
        # Without volume-nocopy, the volume would start with what the image has at that path.
        options += ["--mount", f"type=volume,target={path},volume-nocopy"]
    return options
