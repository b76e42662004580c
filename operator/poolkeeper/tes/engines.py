"""What particular engines need beyond TES itself."""

import re

from poolkeeper.tes import locations, patterns
from poolkeeper.tes.request import TesInput, TesOutput, TesTask

# Nextflow, Sprocket and Cromwell put all of a task's files below these, and expect to be able to write there.
WORK_FOLDERS = ("/work", "/mnt/task", "/cromwell-executions")
_NEXTFLOW_FOLDER = "/work"
_NEXTFLOW_WRAPPER = f"{_NEXTFLOW_FOLDER}/.command.run"
# Nextflow reads `env` and `eval` outputs and a task's trace from these, but doesn't ask for them.
_NEXTFLOW_UNLISTED = (".command.env", ".command.trace")
_OUTPUTS_COMMENT = re.compile(r"^### outputs:\n(?P<lines>(### - .*\n)*)", re.MULTILINE)
_OUTPUT_LINE = re.compile(r"^### - '(.+)'$", re.MULTILINE)


def nextflow_wrapper(task: TesTask) -> TesInput | None:
    """The input that is Nextflow's `.command.run`. None if another engine sent the task."""
    return next((given for given in task.inputs or () if given.path == _NEXTFLOW_WRAPPER and given.url), None)


def unlisted_outputs(task: TesTask, wrapper_text: str) -> list[TesOutput]:
    """The outputs that Nextflow will look for, though it has not listed them.

    It lists none of a typed process's files. A comment in `.command.run` names them.
    """
    exit_file = next((output for output in task.outputs or () if output.path == f"{_NEXTFLOW_FOLDER}/.exitcode"), None)
    if exit_file is None or nextflow_wrapper(task) is None:
        return []
    task_folder = locations.without_query(exit_file.url).rpartition("/")[0]
    comment = _OUTPUTS_COMMENT.search(wrapper_text)
    listed = {output.path for output in task.outputs or ()}
    outputs = []
    for name in (*_NEXTFLOW_UNLISTED, *_OUTPUT_LINE.findall(comment["lines"] if comment else "")):
        path = f"{_NEXTFLOW_FOLDER}/{name}"
        if path in listed:
            continue
        if patterns.has_wildcards(name):
            outputs.append(TesOutput(path=path, path_prefix=_NEXTFLOW_FOLDER, url=task_folder))
        else:
            outputs.append(TesOutput(path=path, url=locations.url_below(task_folder, f"/{name}")))
    return outputs


def nextflow_bin_folders(task: TesTask) -> set[str]:
    """Nextflow puts each file of a pipeline's `bin` at the path of its URL, which a task has to be able to write."""
    if nextflow_wrapper(task) is None:
        return set()
    in_place = (given.path for given in task.inputs or () if given.url and given.url.endswith(given.path))
    return {locations.container_path(path).rpartition("/")[0] for path in in_place} - {""}


def exit_code_file(task: TesTask) -> str:
    """Cromwell's script always exits with 0, and leaves the command's exit code in this file. Empty for others."""
    if "root_workflow_id" not in (task.tags or {}):
        return ""
    return next((output.path for output in task.outputs or () if output.path.endswith("/execution/rc")), "")
