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
    """What tasks must have in common to share an ArrayJob."""

    # The name of the rule, or of the group.
    rule: str
    needs: Needs
    # Shell text that runs before each task's script.
    preamble: str = field(repr=False)
    secret_env: Mapping[str, str] = field(hash=False, repr=False)


@dataclass(frozen=True)
class Task:
    """One Snakemake job or group, ready to run as a task of an ArrayJob."""

    job: Any
    kind: Kind
    # The job's wildcards, by which people recognise the task.
    label: str
    script: str


def await_function(workflow: Any) -> str:
    return f"_pk_latency={int(workflow.execution_settings.latency_wait)}{_AWAIT}"


class TaskMaker:
    """Turns Snakemake's jobs into tasks: plain shell scripts where possible, and otherwise Snakemake processes."""

    def __init__(self, workflow: Any, site: Site, environment: Environment) -> None:
        self._workflow = workflow
        self._site = site
        self._environment = environment
        self._spawner = Spawner(workflow, site)
        precommand = workflow.remote_execution_settings.precommand
        self._precommand = f"{{ {precommand}\n}} || exit\n" if precommand else ""
        self._plain_preamble = self._start_in(os.getcwd()) + plain_shell.FUNCTIONS

    def _start_in(self, folder: str) -> str:
        if self._workflow.storage_settings.assume_common_workdir:
            return f"cd {self._site.shell_word(folder)} || exit\n{self._precommand}"
        return self._precommand

    @cached_property
    def _spawned_preamble(self) -> str:
        return self._start_in(self._workflow.workdir_init) + self._spawner.functions()

    def resolve_tmpdir(self, job: Any) -> None:
        """Resolves `resources.tmpdir`. Call this before Snakemake prints the job, which calls its params' functions."""
        for member in internals.members(job):
            is_stated_here = self._site.is_this_host and not internals.has_builtin_default(
                member, "tmpdir", self._workflow
            )
            if is_stated_here or internals.has_params_from_resources(member):
                # The rule may derive its tmpdir from something that only a node has.
                with contextlib.suppress(Exception):
                    internals.resolve_tmpdir(member)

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
        """The variables for jobs that need Snakemake in their task, keyed by `internals.has_own_process`."""
        commands = [command for job in jobs for command in internals.displayed_commands(job)]
        return {
            has_own_process: self._environment.for_tasks(
                commands, reads_snakefile=True, has_own_process=has_own_process
            )
            for has_own_process in set(map(internals.has_own_process, jobs))
        }


def _label(job: Any) -> str:
    members = internals.members(job)
    pairs = sorted({f"{name}={value}" for member in members for name, value in member.wildcards_dict.items()})
    return "".join(filter(str.isprintable, ",".join(pairs) or job.name))[:_LONGEST_LABEL]
