"""Runs a plain shell rule as Snakemake would, without starting Snakemake in the task.

The submitting Snakemake still checks, touches and records the outputs afterwards, as it does after any remote job.
"""

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from snakemake_interface_executor_plugins.settings import DeploymentMethod, SharedFSUsage

from snakemake_executor_plugin_poolkeeper import internals
from snakemake_executor_plugin_poolkeeper.site import Site

# Outputs are cleared in the task, since a try that was preempted may have left some.
# Linux takes no argument over 128 KiB, so a long command is read from a file.
FUNCTIONS = r"""
_pk_clear() {
  for _pk_path do
    if [ -L "$_pk_path" ]; then rm -f -- "$_pk_path" || exit
    elif [ -d "$_pk_path" ]; then rmdir -- "$_pk_path" 2>/dev/null
    elif [ -e "$_pk_path" ] && [ "$_pk_path" != /dev/null ]; then rm -f -- "$_pk_path" || exit; fi
  done
}
_pk_folders() { for _pk_path do [ -d "$_pk_path" ] || mkdir -p -- "$_pk_path" || exit; done; }
_pk_shell() {
  export OMP_NUM_THREADS="$1" GOTO_NUM_THREADS="$1" OPENBLAS_NUM_THREADS="$1" MKL_NUM_THREADS="$1" \
    VECLIB_MAXIMUM_THREADS="$1" NUMEXPR_NUM_THREADS="$1" TMPDIR="${TMPDIR:-/tmp}"
  export TMP="$TMPDIR" TEMP="$TMPDIR" TEMPDIR="$TMPDIR"
  [ "${#3}" -gt 30000 ] || _pk_exec "$2" -c "$3"
  _pk_file=$(mktemp) && printf '%s\n' "$3" >"$_pk_file" || exit
  trap 'rm -f "$_pk_file"' EXIT
  (_pk_exec "$2" "$_pk_file")
}
"""


def script_for(job: Any, workflow: Any, site: Site) -> str | None:
    """The shell script that runs the job. None if the job needs a Snakemake process in its task."""
    if not _is_plain(job, workflow):
        return None
    try:
        command = internals.shell_command(job)
        if _needs_tmpdir(job, workflow, site, command):
            return None
    except Exception:
        # The Snakemake in the task will meet the same fault, and say where in the Snakefile it is.
        return None
    program = internals.shell_program(job)
    # The image may keep bash elsewhere.
    if not site.is_this_host and shutil.which(os.path.basename(program)) == program:
        program = os.path.basename(program)
    lines = [*_preparations(job, site), shlex.join(["_pk_shell", str(job.threads), program, command])]
    script = "\n".join(lines)
    names_source_cache = not site.is_this_host and internals.source_cache_path(workflow) in script
    if internals.NOT_YET_KNOWN in script or site.is_named_in(script) or names_source_cache:
        return None
    internals.require_unprotected_output(job, workflow)
    return script


def _is_plain(job: Any, workflow: Any) -> bool:
    if job.is_group() or not job.is_shell:
        return False
    methods = workflow.deployment_settings.deployment_method
    return SharedFSUsage.INPUT_OUTPUT in workflow.storage_settings.shared_fs_usage and not (
        job.is_shadow
        or job.benchmark
        or internals.is_cached(job, workflow)
        or (DeploymentMethod.CONDA in methods and job.rule.conda_env)
        or (DeploymentMethod.APPTAINER in methods and job.container_img_url)
        or (DeploymentMethod.ENV_MODULES in methods and job.env_modules)
        or any(file.is_storage for file in (*job.input, *job.output, *job.log))
        or any(internals.is_flagged(file, "update") for file in job.output)
    )


def _needs_tmpdir(job: Any, workflow: Any, site: Site, command: str) -> bool:
    """Whether the job needs a `resources.tmpdir` that only the task can work out."""
    if not internals.has_builtin_default(job, "tmpdir", workflow):
        return not (site.is_this_host and "tmpdir" in internals.resources_of(job))
    if site.is_this_host or not internals.has_params_from_resources(job):
        return False
    # A function may hide what it read, so see whether another folder gives another command.
    with internals.unknown_tmpdir(job):
        return internals.shell_command(job) != command


def _preparations(job: Any, site: Site) -> Iterator[str]:
    if site.is_this_host:
        tmpdir = internals.resources_of(job).get("tmpdir") or tempfile.gettempdir()
        yield f'TMPDIR={shlex.quote(str(tmpdir))}; _pk_folders "$TMPDIR"'
    products = [*job.output, *job.log]
    steps = {
        "rm -rf --": [os.path.normpath(file) for file in products if file.is_directory],
        "_pk_clear": [file for file in products if not file.is_directory],
        "_pk_folders": sorted({os.path.dirname(file) for file in products} - {""}),
        "_pk_await": list(job.input),
    }
    for step, paths in steps.items():
        if paths:
            yield f"{step} {shlex.join(map(str, paths))}"
