"""Writes the shell script that stages one task's inputs, runs its commands and publishes its outputs.

The script is `task.sh`, with a few functions added that call its helpers. A client's text appears only as quoted
arguments of those calls.
"""

import posixpath
import shlex
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from poolkeeper.tes import engines, locations, patterns
from poolkeeper.tes.locations import StorageNames, container_path
from poolkeeper.tes.request import TaskRefused, TesExecutor, TesOutput, TesTask

_HELPERS = (resources.files("poolkeeper.tes") / "task.sh").read_text()


def task_script(task: TesTask, storage: StorageNames, wrapper_text: str = "") -> str:
    """`wrapper_text` is that of a Nextflow task's `.command.run`. Raises `TaskRefused` for a bad path or URL."""
    outputs = [*(task.outputs or ()), *engines.unlisted_outputs(task, wrapper_text)]
    is_nextflow = engines.nextflow_wrapper(task) is not None
    finding = (line for output in outputs for line in _finding(output, storage, is_nextflow))
    return "".join(
        [
            _HELPERS,
            _function("_tes_stage_inputs", _staging(task, storage)),
            _function("_tes_run_executors", map(_running, task.executors)),
            _function("_tes_find_outputs", finding),
            shlex.join(["_tes_main", task.name or "", engines.exit_code_file(task)]),
            "\n",
        ]
    )


def scratch_folders(task: TesTask, storage: StorageNames) -> tuple[str, ...]:
    """The folders that get a scratch volume. No others do, since a volume hides what the image has there."""
    used = list(_paths(task))
    folders = {container_path(volume) for volume in task.volumes or ()}
    folders |= {folder for folder in engines.WORK_FOLDERS if any(_is_within(path, folder) for path in used)}
    for folder in engines.nextflow_bin_folders(task):
        if not (storage.local_folder and _is_within(folder, storage.local_folder)):
            folders.add(folder)
    for folder in folders:
        if storage.local_folder and _is_within(storage.local_folder, folder):
            clash = f"the task needs an empty {folder}, but the pool's storage is {storage.local_folder}"
            raise TaskRefused(f"{clash}; give the pool a storage outside {folder}")
    outermost: list[str] = []
    for folder in sorted(folders):
        if not any(_is_within(folder, outer) for outer in outermost):
            outermost.append(folder)
    return tuple(outermost)


def _paths(task: TesTask) -> Iterator[str]:
    yield from (container_path(given.path) for given in task.inputs or ())
    yield from (container_path(output.path) for output in task.outputs or ())
    for executor in task.executors:
        yield from filter(None, (_workdir(executor), *_streams(executor)))


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _workdir(executor: TesExecutor) -> str:
    if executor.workdir in (None, "", "/"):
        return executor.workdir or ""
    return container_path(executor.workdir or "")


def _streams(executor: TesExecutor) -> list[str]:
    return [container_path(path) if path else "" for path in (executor.stdin, executor.stdout, executor.stderr)]


def _function(name: str, lines: Iterable[str]) -> str:
    body = "".join(f"  {line}\n" for line in lines)
    return f"{name}() {{\n{body}  :\n}}\n"


def _staging(task: TesTask, storage: StorageNames) -> Iterator[str]:
    for folder in scratch_folders(task, storage):
        yield shlex.join(["_tes_require_scratch", folder])
    for folder in _folders_to_make(task):
        yield shlex.join(["_tes_make_folder", folder])
    for given in task.inputs or ():
        path = container_path(given.path)
        if given.content or not given.url:
            yield shlex.join(["_tes_write_input", path, given.content or ""])
        else:
            yield shlex.join(["_tes_copy_input", path, storage.path_of(given.url), locations.shown(given.url)])


def _folders_to_make(task: TesTask) -> Sequence[str]:
    workdirs = [workdir for executor in task.executors if (workdir := _workdir(executor))]
    folders = {*workdirs, *map(container_path, task.volumes or ())}
    for executor in task.executors:
        _, *written = _streams(executor)
        folders |= {posixpath.dirname(path) for path in written if path}
    for output in task.outputs or ():
        folder = patterns.fixed_folder(container_path(output.path))
        # In its own working folder a command may run mkdir, which fails if the folder is there.
        if folder and not any(_is_within(folder, workdir) for workdir in workdirs):
            folders.add(folder)
    return sorted(folders)


def _running(executor: TesExecutor) -> str:
    command = executor.command
    if executor.env:
        # env would take a program with = in its path for a variable. A shell runs only those, since it drops
        # variables with names such as a.b.
        shell = ["/bin/sh", "-c", 'exec "$@"', "sh"] if "=" in command[0] else []
        variables = [f"{name}={value}" for name, value in executor.env.items()]
        command = ["env", "--", *variables, *shell, *command]
    call = shlex.join(["_tes_run", _workdir(executor), *_streams(executor), *command])
    return call if executor.ignore_error else f"{call} || return"


def _finding(output: TesOutput, storage: StorageNames, is_nextflow: bool) -> Iterator[str]:
    path = container_path(output.path)
    url = locations.without_query(output.url)
    target = storage.path_of(output.url)
    has_wildcards = patterns.has_wildcards(path.removeprefix(output.path_prefix or ""))
    if not (output.path_prefix and has_wildcards):
        yield shlex.join(["_tes_aim_at", path, target, url])
        yield shlex.join(["_tes_add_output", path])
    # Nextflow gives only * and ? a prefix. Its other patterns come as one file, with the pattern in the URL.
    may_be_pattern = output.path_prefix or is_nextflow or "*" in path or "?" in path
    if not (may_be_pattern and has_wildcards):
        return
    prefix = output.path_prefix or patterns.fixed_folder(path)
    if not path.startswith(prefix):
        raise TaskRefused(f"the output {locations.shown(path)} doesn't start with its path_prefix")
    rest = path.removeprefix(prefix)
    if not output.path_prefix and url.endswith(rest):
        url = url.removesuffix(rest)
        target = storage.path_of(url)
    yield shlex.join(["_tes_aim_at", prefix.rstrip("/"), target, url])
    for pattern in patterns.output_patterns(path, prefix):
        # Java's patterns match hidden files, and Nextflow itself drops those that a process doesn't want.
        yield from _searching(pattern, matches_hidden=is_nextflow)


def _searching(pattern: patterns.OutputPattern, matches_hidden: bool) -> Iterator[str]:
    cases = []
    for number, level in enumerate(pattern.levels):
        if not (matches_hidden or level.startswith(".")):
            cases.append(f"({number}/.*) return 1;;")
        cases.append(f"({number}/{patterns.for_case(level)}) ;;")
    yield f"_tes_matches() {{ case $1 in {' '.join(cases)} (*) return 1;; esac; }}"
    deep_levels = (str(number) for number, level in enumerate(pattern.levels) if level == patterns.ANY_FOLDERS)
    yield shlex.join(["_tes_add_matches", pattern.folder, str(len(pattern.levels) - 1), " ".join(deep_levels)])
