"""All that we use of Snakemake's own package, which promises plugins nothing: its imports and its private names.

`make test-snakemake-versions` tests this against the lowest and the highest release that we accept.
"""

import contextlib
import functools
import importlib.metadata
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import snakemake.common
import snakemake.io
import snakemake.logging
import snakemake.resources
import snakemake.utils
from snakemake.shell import shell
from snakemake_interface_common.exceptions import WorkflowError

# The lowest Snakemake release that we accept, and the first that we refuse. pyproject.toml has the same range.
VERSIONS = ((9, 15), (9, 28))
# Snakemake's stand-in for a value that it doesn't know yet.
NOT_YET_KNOWN = "<TBD>"

logger = snakemake.logging.logger
is_flagged = snakemake.io.is_flagged
default_image: Callable[[], str] = snakemake.common.get_container_image
_shell: Any = shell
_resources: Any = snakemake.resources


def require_accepted_version() -> None:
    """Checks Snakemake's version. pip does so only when the extra is installed, and not when Snakemake is upgraded."""
    installed = importlib.metadata.version("snakemake")
    version = tuple(int(number) for number in re.findall(r"\d+", installed)[:2])
    if not VERSIONS[0] <= version < VERSIONS[1]:
        wanted = "snakemake>={}.{},<{}.{}".format(*VERSIONS[0], *VERSIONS[1])
        raise WorkflowError(f"poolkeeper's executor doesn't support Snakemake {installed}. Run: pip install '{wanted}'")


def lift_submission_rate_limit(workflow: Any) -> None:
    if limit := workflow.scheduling_settings.max_jobs_per_timespan:
        limit.max_jobs = sys.maxsize


def stop_workflow(workflow: Any, fault: BaseException) -> None:
    workflow.scheduler.executor_error_callback(fault)


def members(job: Any) -> Sequence[Any]:
    """The jobs of a group, or the job itself if it is not a group."""
    return list(job.jobs) if job.is_group() else [job]


def has_own_process(job: Any) -> bool:
    """Whether the local executor would start another Snakemake for the job. Other jobs see the main process's state."""
    return not job.is_group() and bool(job.is_run or job.is_shadow)


def remote_jobs(workflow: Any) -> list[Any]:
    """The jobs that the executor will be given, as far as checkpoints let Snakemake see."""
    dag = workflow.dag
    jobs = dict.fromkeys(dag.get_job_group(job) or job for job in dag.needrun_jobs())
    return [job for job in jobs if not job.is_local]


def has_checkpoints(workflow: Any) -> bool:
    return any(job.is_checkpoint for job in workflow.dag.needrun_jobs())


def files_of(job: Any) -> list[str]:
    """The files that the job writes."""
    return [str(file) for member in members(job) for file in (*member.output, *member.log, member.benchmark) if file]


def files_of_workflow(workflow: Any) -> set[str]:
    """The files that the workflow's jobs read or write."""
    return {str(file) for job in workflow.dag.jobs for file in (*job.input, *files_of(job))}


def source_texts(workflow: Any) -> Iterator[str]:
    """Yields the text of each Snakefile, and of each rule's script or notebook that lies beside one."""
    for source in workflow.included:
        with workflow.sourcecache.open(source) as file:
            yield file.read()
    for rule in workflow.rules:
        if isinstance(script := rule.script or rule.notebook, str | Path):
            with contextlib.suppress(OSError):
                yield Path(rule.basedir.get_path_or_uri(secret_free=True), script).read_text(errors="replace")


def source_cache_path(workflow: Any) -> str:
    return str(workflow.sourcecache.cache_path)


def is_cached(job: Any, workflow: Any) -> bool:
    if hasattr(workflow, "get_cache_mode"):
        return bool(workflow.get_cache_mode(job.rule))
    return bool(workflow.workflow_settings.cache is not None and job.rule.cache and job.rule.cache.output)


def require_unprotected_output(job: Any, workflow: Any) -> None:
    workflow.async_run(job.check_protected_output())


def _value(resource: Any) -> Any:
    """A resource's number, text or function. Later releases of Snakemake wrap each in an object."""
    return getattr(resource, "_value", resource)


def resource_limits(workflow: Any) -> dict[str, Any]:
    """The limits that were given with `--resources`."""
    return {name: _value(limit) for name, limit in workflow.global_resources.items() if not name.startswith("_")}


def limit_cores(workflow: Any, cores: int) -> None:
    """Caps cores as `--cores` does for the local executor: `threads` is scaled down, and a group's jobs take turns."""
    workflow.global_resources["_cores"] = min(cores, _value(workflow.global_resources["_cores"]) or cores)
    forget_resources(workflow)


def forget_resources(workflow: Any) -> None:
    """Drops the jobs' cached resources and params, so that Snakemake works them out again."""
    dag = workflow.dag
    for job in dag.needrun_jobs():
        job._params = None
        for job_or_group in filter(None, (job, dag.get_job_group(job))):
            job_or_group._resources = None
            job_or_group._scheduler_resources = None


def resources_of(job: Any) -> dict[str, Any]:
    """The job's resources, without Snakemake's own counts of cores and nodes, and without values not yet known."""
    items = job.resources.items()
    return {name: value for name, value in items if not name.startswith("_") and str(value) != NOT_YET_KNOWN}


def is_stated(job: Any, name: str) -> bool:
    return any(name in member.rule.resources for member in members(job))


def has_resource_functions(job: Any, workflow: Any) -> bool:
    """Whether the resources that the user set may differ between the jobs of this job's rule."""
    names = (name for name, resource in job.rule.resources.items() if callable(_value(resource)))
    return not all(has_builtin_default(job, name, workflow) for name in names)


def settle_known_resources(job: Any, workflow: Any) -> bool:
    """Works out the job's resources, except those from functions that may read files which don't exist yet.

    Returns whether the job's threads are known. `forget_resources` undoes this.
    """
    dag = workflow.dag
    for member in members(job):
        if any(map(dag.needrun, dag.dependencies[member])):
            rule = member.rule
            functions = {name for name, resource in rule.resources.items() if callable(_value(resource))}
            if "_cores" in functions:
                return False
            member._resources = rule.expand_resources(member.wildcards_dict, member.input, member.attempt, functions)
    return True


def has_builtin_default(job: Any, name: str, workflow: Any) -> bool:
    """Whether neither the rule nor the user has set this resource."""
    if name not in job.rule.resources:
        return True
    value = _value(job.rule.resources[name])
    if not hasattr(_resources, "DefaultResources"):
        return inspect.isfunction(value) and _expression_of(value) in _resources.Resources.DEFAULTS["full"].values()
    defaults = workflow.resource_settings.default_resources
    builtin = f"{name}={_resources.DefaultResources.defaults.get(name)}"
    return bool(defaults and builtin in defaults.args and value is defaults.parsed[name])


@functools.cache
def _expression_of(function: Any) -> Any:
    """The text from which Snakemake made a resource's function, if it did."""
    function = inspect.unwrap(function)
    return inspect.getclosurevars(function).nonlocals.get("value") if inspect.isfunction(function) else None


def has_params_from_resources(job: Any) -> bool:
    for function in filter(callable, job.rule.params):
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            continue
        if any(parameter.name == "resources" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return True
    return False


def resolve_tmpdir(job: Any) -> None:
    """Sets the job's `resources.tmpdir` to its value on this machine. Snakemake leaves it unknown for a remote job."""
    job._resources = job.rule.expand_resources(job.wildcards_dict, job.input, job.attempt)
    # The local executor keeps the params of the first attempt.
    if job.attempt == 1:
        job._params = None


@contextlib.contextmanager
def unknown_tmpdir(job: Any) -> Iterator[None]:
    """Undoes `resolve_tmpdir` for a while. The params are still those of the first attempt."""
    resolved = (job._resources, job._params)
    attempt = job.attempt
    try:
        try:
            job.attempt = 1
            job._expand_params()
        finally:
            job.attempt = attempt
        yield
    finally:
        job._resources, job._params = resolved


def shell_program(job: Any) -> str:
    return str(job.resources.get("shell_exec") or _shell.get_executable() or "/bin/sh")


def shell_command(job: Any) -> str:
    """Calls the function that Snakemake compiled from the rule, with a `shell` that only fills in the command.

    `job.shellcmd` is for display: in a rule of a module, it takes variables such as `config` from the wrong Snakefile.
    """
    commands: list[str] = []

    def fill_in(template: str, **variables: Any) -> None:
        commands.append(snakemake.utils.format(template, stepout=2, **variables))

    body = job.rule.run_func
    known = {
        "input": job.input._plainstrings(),
        "output": job.output._plainstrings(),
        "log": job.log._plainstrings(),
        "params": job.params,
        "wildcards": job.wildcards,
        "threads": job.threads,
        "resources": job.resources,
        "rule": job.rule.name,
        "jobid": job.jobid,
        "basedir": job.rule.basedir,
    }
    copy = types.FunctionType(body.__code__, body.__globals__ | {"shell": fill_in}, closure=body.__closure__)
    copy(*map(known.get, inspect.signature(body).parameters))
    (command,) = commands
    return " ".join((_shell._get_process_prefix(shell_program(job)), command, _shell._process_suffix)).strip()


def displayed_commands(job: Any) -> Iterator[str]:
    for member in members(job):
        # The Snakemake in the task reports a command that can't be filled in.
        with contextlib.suppress(Exception):
            yield member.shellcmd or ""


def workflow_cores(workflow: Any) -> int | None:
    """The limit on cores for the jobs that run now. The Snakefile may have been read with a higher limit."""
    cores: int | None = _value(workflow.global_resources["_cores"])
    return cores


def _run_in_task() -> None:
    """Snakemake's command line, with the job as JSON in the first argument.

    Its flags can't carry every name: `--target-jobs` splits at commas and colons, and strips quotes.
    Only the text of this function reaches the task, whose image has no poolkeeper.
    """
    import json
    import os
    import sys

    # As with `python -m`.
    sys.path[0] = os.getcwd()
    job = json.loads(sys.argv.pop(1))
    variables = dict(os.environ)

    from snakemake import cli, exceptions, jobs, workflow
    from snakemake_interface_executor_plugins.utils import TargetSpec

    execute = workflow.Workflow.execute

    def execute_as_submitted(self: "Any", *arguments: "Any", **options: "Any") -> "Any":
        self.global_resources["_cores"] = job["cores"]
        if job["restores_variables"]:
            os.environ.update({name: value for name, value in variables.items() if name in os.environ})
        for rule in self.rules:
            rule.restart_times = job["retries"].get(rule.name, rule.restart_times)
        return execute(self, *arguments, **options)

    expand_params: Any = jobs.Job._expand_params

    def expand_params_of_first_attempt(self: "Any") -> None:
        attempt = self.attempt
        self.attempt = 1
        expand_params(self)
        self.attempt = attempt

    workflow.Workflow.execute = execute_as_submitted  # type: ignore[method-assign]
    if job["is_as_main_process"]:
        jobs.Job._expand_params = expand_params_of_first_attempt  # type: ignore[method-assign]
    try:
        parser, arguments = cli.parse_args(None)
        arguments.target_jobs = [TargetSpec(*target) for target in job["targets"]]
        arguments.allowed_rules = {rule for rule, _ in job["targets"]}
        arguments.unneeded_temp_files = set(job["unneeded_temp_files"])
        succeeded = cli.args_to_api(arguments, parser)
    except Exception as error:
        exceptions.print_exception(error)
        succeeded = False
    sys.exit(0 if succeeded else 1)


def task_program() -> str:
    """The source text of the program that runs a job in a task, for `python -c`."""
    return f"{inspect.getsource(_run_in_task)}\n{_run_in_task.__name__}()\n"
