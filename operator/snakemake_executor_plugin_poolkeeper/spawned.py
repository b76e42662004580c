"""Runs a job through a Snakemake process in the task."""

import ast
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable
from typing import Any

from snakemake_interface_executor_plugins.settings import SharedFSUsage

from snakemake_executor_plugin_poolkeeper import internals
from snakemake_executor_plugin_poolkeeper.settings import common_settings
from snakemake_executor_plugin_poolkeeper.site import Site

_SECRET_FLAGS_VARIABLE = "POOLKEEPER_SNAKEMAKE_FLAGS"
_PYTHON_STRING = re.compile(r"""(?<!\S)("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')(?!\S)""")
_PATHS_OF_THIS_HOST = ("--scheduler-solver-path", "--conda-base-path", "--runtime-source-cache-path")


def words_of(arguments: str) -> list[str]:
    """Splits Snakemake's arguments into words, which it quotes as Python does.

    A shell can't be left to split them: it would run a `$(...)` in an argument that also holds an apostrophe.
    """
    return shlex.split(_PYTHON_STRING.sub(lambda string: shlex.quote(ast.literal_eval(string[0])), arguments))


def _by_flag(words: Iterable[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if re.fullmatch(r"--[a-z][-a-z0-9]*", word):
            values = []
            flags[word] = values
        else:
            values.append(word)
    return flags


def _as_text(flags: dict[str, list[str]]) -> str:
    return shlex.join(word for flag, values in flags.items() for word in (flag, *values))


def _retries_in_task(job: Any) -> dict[str, int]:
    """How often the task's own Snakemake retries each rule. A group's member is retried alone, as it is locally."""
    if job.is_group():
        return {member.rule.name: member.restart_times for member in internals.members(job)}
    # The main process submits the retry of any other job, since a retry may book more resources.
    return {} if internals.has_own_process(job) else {job.rule.name: 0}


class Spawner:
    """Writes the shell text that starts Snakemake in a task, to run one job or group."""

    def __init__(self, workflow: Any, site: Site) -> None:
        self._workflow = workflow
        self._site = site
        self._factory = workflow.spawned_job_args_factory
        self._shared = workflow.storage_settings.shared_fs_usage
        # A storage plugin may take a credential as a flag, and so may the workflow through `--config`.
        self._secret_flags = _by_flag(words_of(" ".join(self._factory.get_storage_provider_args())))
        if site.may_create_secrets and (config := self._snakemakes_flags().get("--config")):
            self._secret_flags["--config"] = config

    @property
    def secret_env(self) -> dict[str, str]:
        flags = {_SECRET_FLAGS_VARIABLE: _as_text(self._secret_flags)} if self._secret_flags else {}
        return dict(self._factory.get_storage_provider_envvars()) | flags

    def functions(self) -> str:
        """Shell text that defines `_pk_job`, which takes a job's own arguments."""
        workflow = self._workflow
        python = f'_pk_exec {shlex.quote(self._site.python)} "$@"'
        lines = [f'_pk_python() {{ eval "set -- \\"\\$@\\" ${{{_SECRET_FLAGS_VARIABLE}-}}"; {python}; }}']
        if SharedFSUsage.SOURCES not in self._shared:
            provider = words_of(self._factory.get_default_storage_provider_args())
            deployment = ["--deploy-sources", workflow.source_archive.query, workflow.source_archive.checksum]
            lines.append(f"(_pk_python -m snakemake {shlex.join([*deployment, *provider])}) || exit")
        sources = f"--snakefile {self._source(workflow.main_snakefile)}"
        if workflow.overwrite_configfiles:
            sources += f" --configfiles {' '.join(map(self._source, workflow.overwrite_configfiles))}"
        program = shlex.quote(internals.task_program())
        lines.append(f'_pk_job() {{ _pk_python -c {program} "$@" {sources} {_as_text(self._general_flags())}; }}')
        return "\n".join(lines) + "\n"

    def _source(self, path: Any) -> str:
        if "://" in str(path):
            return shlex.quote(str(path))
        if SharedFSUsage.SOURCES in self._shared:
            return self._site.shell_word(path)
        return shlex.quote(os.path.relpath(path))

    def _snakemakes_flags(self) -> dict[str, list[str]]:
        return _by_flag(words_of(self._factory.general_args(common_settings)))

    def _general_flags(self) -> dict[str, list[str]]:
        flags = self._snakemakes_flags() | {"--mode": ["remote"]}
        dropped = {"--configfiles", "--directory", *self._secret_flags}
        if not self._site.is_this_host:
            dropped.update(_PATHS_OF_THIS_HOST)
            # The image has its own software, whatever the flags say.
            own = ("software-deployment", "source-cache")
            shared = [usage for usage in flags["--shared-fs-usage"] if usage not in own]
            flags["--shared-fs-usage"] = shared or ["none"]
        flags = {flag: values for flag, values in flags.items() if flag not in dropped}
        # The Snakefile may compute with `workflow.cores`.
        cores = self._workflow.resource_settings.cores
        flags["--cores"] = [str(self._site.node.cores if cores in (None, sys.maxsize) else cores)]
        if self._workflow.overwrite_workdir is not None:
            # The task starts in that directory. The flag turns the Snakefile's `workdir` off.
            flags["--directory"] = ["."]
        return flags

    def _main_process_flags(self) -> dict[str, list[str]]:
        """The flags that affect a job, but that Snakemake passes to no other process."""
        workflow = self._workflow
        flags: dict[str, list[str]] = {}
        if limits := internals.resource_limits(workflow):
            flags["--resources"] = [f"{name}={limit}" for name, limit in limits.items()]
        if workflow.config_settings.replace_workflow_config:
            flags["--replace-workflow-config"] = []
        if omitted := workflow.storage_settings.omit_flags:
            flags["--omit-flags"] = sorted(omitted)
        return flags

    def script_for(self, job: Any) -> str:
        workflow = self._workflow
        is_as_main_process = not internals.has_own_process(job)
        description = {
            "targets": job.get_target_spec(),
            "unneeded_temp_files": [str(file) for file in workflow.dag.get_unneeded_temp_files(job)],
            # A group's members must not spread over more of the node than the task has booked.
            "cores": (job.threads or 1) if job.is_group() else internals.workflow_cores(workflow),
            "is_as_main_process": is_as_main_process,
            "retries": _retries_in_task(job),
            # The task reads the Snakefile again, which would change its variables a second time.
            "restores_variables": is_as_main_process and workflow.storage_settings.assume_common_workdir,
        }
        flags = {"--attempt": [str(job.attempt)]}
        if is_as_main_process:
            flags |= self._main_process_flags()
        if job.is_group():
            flags["--local-groupid"] = [str(job.jobid)]
        else:
            flags |= {"--local-groupid": [workflow.group_settings.local_groupid], "--force-use-threads": []}
        script = f"_pk_job {shlex.quote(json.dumps(description))} {_as_text(flags)}"
        if awaited := self._awaited(job):
            return f"_pk_await {' '.join(awaited)}\n{script}"
        return script

    def _awaited(self, job: Any) -> list[str]:
        """Shell words for the files that the task must see before it starts the job."""
        if SharedFSUsage.INPUT_OUTPUT not in self._shared:
            return []
        files = (str(file) for file in job.get_wait_for_files() if not getattr(file, "is_storage", False))
        return [self._site.shell_word(file) for file in files if self._site.can_see(file)]
