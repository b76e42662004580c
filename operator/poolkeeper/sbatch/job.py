"""Builds the parts of an ArrayJob that make its tasks run as they would under sbatch."""

import getpass
import os
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.jobs.pool import Pool
from poolkeeper.sbatch import environment, start_folder
from poolkeeper.sbatch.directives import Directives
from poolkeeper.sbatch.environment import Export
from poolkeeper.sbatch.log_files import LogFile
from poolkeeper.sbatch.script import SbatchScript
from poolkeeper.sbatch.start_folder import StartFolder

# The folder among a job's files that holds the script, and what runs it.
OWN_FOLDER = ".sbatch"
SCRIPT_PATH = f"{OWN_FOLDER}/script"
# The start of such a job's command. The rest is the script's arguments, or else the user's own command.
WRAPPER = ["/bin/sh", f"{OWN_FOLDER}/run"]
_SETTING = "POOLKEEPER_SBATCH_"
# What Slurm puts for %a in a job that is no array, and for %s in a batch script.
_NO_TASK_ID = 4294967294
_BATCH_STEP = "batch"
_ONE_PROCESS = re.compile(r"(^|\s)(-np? ?|--ntasks[= ])1\b")


@dataclass
class SbatchJob:
    """Holds what an sbatch script, --array and --chdir add to a job."""

    directives: Directives
    script: SbatchScript | None
    # The job's own name, and the number that its first task gets as SLURM_JOB_ID.
    name: str
    job_id: int
    pools: Sequence[Pool]
    # Whether the user has said that the script's programs are there without `module load`.
    skips_modules: bool
    files: dict[str, bytes] = field(default_factory=dict)
    secret_env: dict[str, str] = field(default_factory=dict, repr=False)
    notices: list[str] = field(default_factory=list)
    start: StartFolder | None = None

    def complete(self, spec: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the spec with the command, variables and mount that it needs, and fills in the other attributes."""
        self.files[f"{OWN_FOLDER}/run"] = _task_script("run")
        chdir = self.directives.text("chdir")
        if self.script or chdir:
            self.start = start_folder.choose(chdir, self.pools, has_outputs="outputs" in spec)
        in_container = "image" in spec and any(pool.spec.local and pool.spec.local.containers for pool in self.pools)
        variables = self._slurm_variables(spec) | self._start_variables()
        stated = [variable["name"] for variable in spec.get("env", ())]
        if self.script:
            self._require_results_for_outputs(self.script, spec)
            on_this_host = not in_container and all(map(start_folder.is_this_machine, self.pools))
            variables |= self._add_script(self.script, stated, on_this_host, has_image="image" in spec)
            variables |= self._log_variables(has_one_task=spec.get("count") == 1 or len(spec.get("items", ())) == 1)
        env = [{"name": name, "value": value} for name, value in variables.items() if name not in stated]
        completed = {**spec, "env": [*spec.get("env", ()), *env]}
        completed["command"] = [*WRAPPER, *spec["command"]]
        if in_container and self.start and self.start.kind == "host":
            completed["volumes"] = [*spec.get("volumes", ()), *_mounts({self.start.path, os.getcwd()})]
        return completed

    def _require_results_for_outputs(self, script: SbatchScript, spec: Mapping[str, Any]) -> None:
        assert self.start
        if "outputs" in spec and self.start.kind != "outputs" and b"TASK_OUTPUT" not in script.content:
            cause = "the script's results stay in the folder where it starts, and it writes none to $TASK_OUTPUT"
            raise Problem(Reason.INVALID_SPEC, f"{cause}; leave out --outputs")

    @property
    def _slurm_name(self) -> str:
        return self.directives.text("job-name") or (self.script.name if self.script else self.name)

    def _slurm_variables(self, spec: Mapping[str, Any]) -> dict[str, str]:
        """The variables that are the same for all tasks. The task works out the others."""
        variables: dict[str, object] = {
            f"{_SETTING}ID": self.job_id,
            "SLURM_JOB_NAME": self._slurm_name,
            "SLURM_JOB_USER": getpass.getuser(),
            "SLURM_JOB_PARTITION": ",".join(pool.name for pool in self.pools),
            "SLURM_SUBMIT_HOST": socket.gethostname(),
            "SLURM_NTASKS": self.directives.processes,
            "SLURM_NTASKS_PER_NODE": self.directives.processes,
        }
        if gpus := spec.get("resources", {}).get("gpu"):
            variables |= {"SLURM_GPUS": gpus, "SLURM_GPUS_ON_NODE": gpus, "SLURM_GPUS_PER_NODE": gpus}
        if array := self.directives.array:
            variables |= {
                "SLURM_ARRAY_JOB_ID": self.job_id,
                "SLURM_ARRAY_TASK_COUNT": len(array.ids),
                "SLURM_ARRAY_TASK_MIN": array.ids[0],
                "SLURM_ARRAY_TASK_MAX": array.ids[-1],
                "SLURM_ARRAY_TASK_STEP": array.step,
            }
        return {name: str(value) for name, value in variables.items()}

    def _start_variables(self) -> dict[str, str]:
        if self.start is None:
            return {}
        variables = {f"{_SETTING}START_IN": self.start.kind, f"{_SETTING}FOLDER": self.start.path or "."}
        if self.start.kind == "host":
            variables["SLURM_SUBMIT_DIR"] = os.getcwd()
            variables[f"{_SETTING}UMASK"] = _umask()
        return variables

    def _add_script(
        self, script: SbatchScript, stated: Sequence[str], on_this_host: bool, has_image: bool
    ) -> dict[str, str]:
        """Returns the submitter's variables that may stand in the job's spec."""
        _require_one_process(script, self.directives.processes)
        self.files[SCRIPT_PATH] = script.content
        for command in ("srun", "sbatch"):
            self.files[f"{OWN_FOLDER}/bin/{command}"] = _task_script(command)
        export = self.directives.parsed("export", Export.of) or Export(takes_all=True, named={})
        passed = environment.passed(export, os.environ, script.variable_names, stated, on_this_host)
        self.secret_env = passed.secret_env()
        if passed.private and not on_this_host:
            self.notices.append(f"tasks get these of your variables: {', '.join(passed.private)}")
        # Only bash takes functions from its environment.
        if script.calls_of("module|ml") and not (passed.has_function("module") and script.runs_in_bash):
            self._skip_modules(script.module_loads, has_image)
        return passed.plain

    def _skip_modules(self, loads: Sequence[str], has_image: bool) -> None:
        if loads and not (has_image or self.skips_modules):
            raise Problem(
                Reason.INVALID_SPEC,
                f"{loads[0]}: the tasks will have no `module` command, and would run whatever programs they find. Name "
                "an image that has the programs with --image, or add --skip-modules if they are on the PATH",
            )
        self.notices.append(f"`module` does nothing, so programs come from the {'image' if has_image else 'PATH'}")
        for command in ("module", "ml"):
            self.files[f"{OWN_FOLDER}/bin/{command}"] = _task_script("module")

    def _log_variables(self, has_one_task: bool) -> dict[str, str]:
        assert self.start
        output = self.directives.text("output")
        if output is None and self.start.kind != "outputs":
            output = "slurm-%A_%a.out" if self.directives.array else "slurm-%j.out"
        error = self.directives.text("error")
        variables = {f"{_SETTING}APPENDS": "1"} if self.directives.appends else {}
        for stream, pattern in (("OUT", output), ("ERR", None if error == output else error)):
            if pattern and self._is_kept(pattern):
                variables |= self._stream_variables(f"{_SETTING}{stream}", pattern, has_one_task)
        return variables

    def _is_kept(self, pattern: str) -> bool:
        assert self.start
        if pattern == os.devnull:
            return False
        is_outside = pattern.startswith("/") or (self.start.kind == "outputs" and ".." in pattern.split("/"))
        if is_outside and self.start.kind != "host":
            self.notices.append(f"{pattern} would vanish with its node, so read the output with: poolkeeper logs")
            return False
        return True

    def _stream_variables(self, name: str, pattern: str, has_one_task: bool) -> dict[str, str]:
        assert self.start
        known: dict[str, str | int] = {"A": self.job_id, "u": getpass.getuser(), "x": self._slurm_name}
        known |= {"n": 0, "t": 0, "s": _BATCH_STEP}
        if not self.directives.array:
            known |= {"a": _NO_TASK_ID, "b": _NO_TASK_ID % 10}
        file = LogFile.of(pattern, known)
        may_share = self.directives.appends and self.start.kind == "host"
        if not (has_one_task or file.differs_by_task or may_share):
            # Each task would empty the file, and tasks on several machines can't even append to one file in a bucket.
            letter = "a" if self.directives.array else "j"
            file = file.with_suffix_for_each_task(letter)
            self.notices.append(f"each task writes its own output file, {pattern}.%{letter}")
        return {name: file.printf_format, f"{name}_LETTERS": " ".join(file.letters)}


def _umask() -> str:
    mask = os.umask(0o077)
    os.umask(mask)
    return f"{mask:03o}"


def _task_script(name: str) -> bytes:
    return (resources.files("poolkeeper.sbatch") / "task_scripts" / f"{name}.sh").read_bytes()


def _mounts(folders: set[str]) -> list[dict[str, str]]:
    for folder in folders:
        if re.search("[:,]", folder) or folder == "/":
            raise Problem(Reason.INVALID_SPEC, f"a container can't mount the folder {folder}; submit from another")
    return [{"hostPath": folder, "mountPath": folder} for folder in sorted(folders)]


def _require_one_process(script: SbatchScript, processes: int) -> None:
    for place, _ in script.calls_of("sbatch|salloc"):
        advice = "submit that script yourself, with --after"
        raise Problem(Reason.INVALID_SPEC, f"{place}: a task can't submit jobs to Slurm; {advice}")
    for place, _ in script.calls_of("mpirun|mpiexec|ibrun"):
        advice = "Slurm's variables would make it look for Slurm, so run it with `submit -- COMMAND`, on one node"
        raise Problem(Reason.INVALID_SPEC, f"{place}: MPI is not supported in a script. {advice}")
    for place, arguments in script.calls_of("srun"):
        if processes > 1 and not _ONE_PROCESS.search(arguments):
            cause = f"srun would start {processes} copies of the command, and poolkeeper starts one"
            raise Problem(Reason.INVALID_SPEC, f"{place}: {cause}; add --ntasks=1, or use an array")
