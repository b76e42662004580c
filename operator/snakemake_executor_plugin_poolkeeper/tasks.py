"""Turns a Snakemake job into the shell script and the needs of a task."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from snakemake_executor_plugin_poolkeeper import internals, plain_shell
from snakemake_executor_plugin_poolkeeper.environment import Environment, Variables
from snakemake_executor_plugin_poolkeeper.needs import Needs, needs_of
from snakemake_executor_plugin_poolkeeper.site import Site
from snakemake_executor_plugin_poolkeeper.spawned import Spawner

_LONGEST_LABEL = 200

# A mounted bucket may show a file some time after another machine wrote it.
_AWAIT = r"""
_pk_await() {
  _pk_waited=0
  for _pk_path do
    until [ -e "$_pk_path" ]; do
      if [ $((_pk_waited += 1)) -gt "$_pk_latency" ]; then
        printf 'poolkeeper: this task sees no %s. Is the file system shared, and --latency-wait long enough?\n' \
          "$_pk_path" >&2
        exit 1
      fi
      sleep 1
    done
  done
}
"""


@dataclass(frozen=True)
class Kind:
    """Tasks that are equal in this can share an ArrayJob."""

    # Or the group's name.
    rule: str
    needs: Needs
    # Shell text that runs before each task's script.
    preamble: str = field(repr=False)
    secret_env: Mapping[str, str] = field(hash=False, repr=False)


@dataclass(frozen=True)
class Task:
    job: Any
    kind: Kind
    # Its wildcards, by which people know it.
    label: str
    script: str


def await_function(workflow: Any) -> str:
    return f"_pk_latency={int(workflow.execution_settings.latency_wait)}{_AWAIT}"


class TaskMaker:
    def __init__(self, workflow: Any, site: Site, environment: Environment) -> None:
        self._workflow = workflow
        self._site = site
        self._environment = environment
        self._spawner = Spawner(workflow, site)
        precommand = workflow.remote_execution_settings.precommand
        self._precommand = f"{{ {precommand}\n}} || exit\n" if precommand else ""
        self._plain_preamble = self._start_in(os.getcwd()) + plain_shell.FUNCTIONS

    def _start_in(self, folder: str) -> str:
        is_shared = self._workflow.storage_settings.assume_common_workdir
        return (f"cd {self._site.shell_word(folder)} || exit\n" if is_shared else "") + self._precommand

    @cached_property
    def _spawned_preamble(self) -> str:
        return self._start_in(self._workflow.workdir_init) + self._spawner.functions()

    def resolve_tmpdir(self, job: Any) -> None:
        """Before Snakemake prints the job, which calls the functions in its params."""
        for each in internals.members(job):
            is_stated_here = self._site.is_this_host and not internals.has_builtin_default(
                each, "tmpdir", self._workflow
            )
            if is_stated_here or internals.has_params_from_resources(each):
                # The rule may derive it from something that only a node has.
                with contextlib.suppress(Exception):
                    internals.resolve_tmpdir(each)

    def tasks_for(self, jobs: Sequence[Any]) -> list[Task]:
        scripts = [plain_shell.script_for(job, self._workflow, self._site) for job in jobs]
        plain = self._environment.for_tasks(filter(None, scripts))
        plain_preamble = plain.script + self._plain_preamble
        spawned = self._spawned_variables([job for job, script in zip(jobs, scripts, strict=True) if not script])
        tasks = []
        for job, script in zip(jobs, scripts, strict=True):
            rule = str(job.groupid if job.is_group() else job.name)
            needs = needs_of(job, self._workflow, self._site)
            if script:
                kind = Kind(rule, needs, plain_preamble, plain.secret_env)
            else:
                variables = spawned[internals.has_own_process(job)]
                secret_env = variables.secret_env | self._spawner.secret_env
                kind = Kind(rule, needs, variables.script + self._spawned_preamble, secret_env)
            tasks.append(Task(job, kind, _label(job), script or self._spawner.script_for(job)))
        return tasks

    def _spawned_variables(self, jobs: Sequence[Any]) -> dict[bool, Variables]:
        """By whether the local executor would give the job a process of its own."""
        commands = [command for job in jobs for command in internals.displayed_commands(job)]
        return {
            has_own_process: self._environment.for_tasks(commands, True, has_own_process)
            for has_own_process in set(map(internals.has_own_process, jobs))
        }


def _label(job: Any) -> str:
    members = internals.members(job)
    pairs = sorted({f"{name}={value}" for each in members for name, value in each.wildcards_dict.items()})
    return "".join(filter(str.isprintable, ",".join(pairs) or job.name))[:_LONGEST_LABEL]
