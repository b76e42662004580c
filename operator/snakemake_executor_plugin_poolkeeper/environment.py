"""Chooses which of this process's environment variables a task gets.

Values travel in a Secret, and scripts hold only names.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError

from snakemake_executor_plugin_poolkeeper import internals, variable_reads
from snakemake_executor_plugin_poolkeeper.site import Site

# An ArrayJob takes 128 variables and 64 KiB. The rest is for its command and for storage plugins.
_MAX_OWN_KEYS = 100
_MAX_BYTES = 60_000
# This key holds the values that have no key of their own. Each is on its own line, so that the operator can mask it.
_PACKED = "POOLKEEPER_SNAKEMAKE_VALUES"
# The operator has the same limit. Masking a shorter line would hide too much other text.
_SHORTEST_MASKED = 6

_SEARCH_PATHS = re.compile(r"(LD_LIBRARY_|LIBRARY_|C|CLASS|MAN|PYTHON|PKG_CONFIG_)?PATH|PERL5?LIB|R_LIBS(_USER|_SITE)?")
_OF_THIS_MACHINE = re.compile(
    rf"{_SEARCH_PATHS.pattern}|HOME|USER|LOGNAME|SHELL|HOSTNAME|TMP|TEMP|TMPDIR|TEMPDIR|VIRTUAL_ENV|"
    r"(CONDA|CUDA|SLURM|SSH|XDG)_.*"
)
_SET_BY_POOLKEEPER = re.compile(r"(TASK|POOLKEEPER)_.*|CUDA_VISIBLE_DEVICES")
# Snakemake chooses its temporary folder before it reads the Snakefile, and gives that to every command.
_TEMPORARY_FOLDER = ("TMPDIR", "TMP", "TEMP", "TEMPDIR")
_SET_BY_SHELL = {"_", "PWD", "OLDPWD", "SHLVL"}
# A local pool's tasks inherit these variables from the operator.
_OF_THE_OPERATOR = {"LANG", "LC_ALL", "TZ"}
# The names that a script can set. /bin/sh may be bash, which reserves some of the names that are excluded here.
_SHELL_NAME = re.compile(r"(?!(SHELLOPTS|BASHOPTS|BASH_VERSINFO|E?UID|PPID|IFS|OPTIND)$|_pk_)[A-Za-z_]\w{0,127}", re.A)
_WORD = re.compile(r"\w+")
_SCRIPT_PATH = re.compile(r"[\w./+-]+\.(?:sh|bash|py|[Rr]|pl|rb|jl|awk)\b")
_LONGEST_PATH = 1000
_LONGEST_SCRIPT = 1_000_000


@dataclass(frozen=True)
class Variables:
    """A task's environment: a Secret's keys, and the script that turns them into variables."""

    # Shell text that sets the variables, and defines `_pk_exec`, which starts a program with all of them.
    script: str
    secret_env: dict[str, str] = field(repr=False)


class Environment:
    """Tracks which environment variables the workflow uses, and prepares them for tasks."""

    def __init__(self, workflow: Any, site: Site, initial: Mapping[str, str]) -> None:
        """`initial` has the variables from before the Snakefile was read."""
        self._workflow = workflow
        self._site = site
        self._initial = initial
        self._removed_by_snakefile = {name: value for name, value in initial.items() if name not in os.environ}
        only_declared: bool = workflow.executor_settings.only_declared_env
        self._passes_all = site.is_this_host and not only_declared
        self._passes_used = not only_declared
        self._used: set[str] = set()
        self._scripts_read: set[str] = set()
        self._record_uses(internals.source_texts(workflow))
        self._umask = os.umask(0o077)
        os.umask(self._umask)

    def for_tasks(
        self, commands: Iterable[str] = (), reads_snakefile: bool = False, has_own_process: bool = False
    ) -> Variables:
        """Packs the variables as they are at this moment, since `onstart` and input functions may change them.

        `has_own_process` means that the local executor would start another Snakemake for the job, which chooses its
        temporary folder anew.
        """
        self._record_uses(commands)
        present = dict(os.environ)
        if not has_own_process:
            present = {name: value for name, value in present.items() if name not in _TEMPORARY_FOLDER}
            present |= {name: self._initial[name] for name in _TEMPORARY_FOLDER if name in self._initial}
        if reads_snakefile:
            # The Snakefile will remove these variables again, and may fail if they aren't there.
            present = self._removed_by_snakefile | present
        named = self._named(present)
        inherited = present.keys() - named - _SET_BY_SHELL if self._passes_all else set()
        packer = _Packer(self._site.mount_paths)
        for name in [*named, *sorted(inherited)]:
            self._pack(packer, name, present[name], is_named=name in named)
        removed = (self._initial.keys() | (_OF_THE_OPERATOR if self._passes_all else set())) - present.keys()
        packer.unset(removed)
        variables = packer.finish(f"umask {self._umask:03o}\n" if self._passes_all else "")
        if variables.secret_env and not self._site.may_create_secrets:
            raise WorkflowError(
                "tasks get their environment variables from a Secret, and you may not create Secrets in the pool's "
                "namespace. Ask for the right to create, patch and delete them. Or, if the workflow declares and sets "
                "no variable, pass --poolkeeper-only-declared-env"
            )
        self._require_within_size_limit(variables, {name: present[name] for name in (*named, *inherited)})
        return variables

    def masked(self, text: str) -> str:
        """Hides the values that tasks get, except the paths and names that make an error readable."""
        present = dict(os.environ)
        names = present if self._passes_all else self._named(present)
        values = (present[name] for name in names if not _OF_THIS_MACHINE.fullmatch(name))
        lines = {line.strip() for value in values if not os.path.exists(value) for line in value.splitlines()}
        for line in sorted(lines, key=len, reverse=True):
            if len(line) >= _SHORTEST_MASKED:
                text = text.replace(line, "[hidden]")
        return text

    def _record_uses(self, texts: Iterable[str]) -> None:
        """Records the variables that the texts may read.

        A name counts wherever it stands as a word, since every language has several ways to read a variable.
        """
        if not self._passes_used:
            return
        text = "\n".join(texts)
        lines = "\n".join([text, *self._scripts_named_in(text)]).splitlines()
        words = {word for line in lines if not line.lstrip().startswith("#") for word in _WORD.findall(line)}
        names = (words & {*self._initial, *os.environ}) | variable_reads.names()
        # The set is replaced, and not changed in place, since another thread reads it.
        self._used = self._used | {name for name in names if not _OF_THIS_MACHINE.fullmatch(name)}

    def _scripts_named_in(self, text: str) -> Iterator[str]:
        words = {word for word in text.split() if len(word) < _LONGEST_PATH}
        for path in set(_SCRIPT_PATH.findall(" ".join(words))) - self._scripts_read:
            if os.path.isfile(path):
                self._scripts_read.add(path)
                with contextlib.suppress(OSError), open(path, errors="replace") as file:
                    yield file.read(_LONGEST_SCRIPT)

    def _named(self, present: Mapping[str, str]) -> list[str]:
        """The variables that the workflow declares, followed by those that it sets or uses."""
        declared = present.keys() & self._workflow.envvars
        changed = {name for name, value in present.items() if self._initial.get(name) != value}
        others = (changed | (self._used & present.keys())) - declared - _SET_BY_SHELL
        return [*sorted(declared), *sorted(others)]

    def _pack(self, packer: "_Packer", name: str, value: str, is_named: bool) -> None:
        initial = self._initial.get(name)
        is_declared = name in self._workflow.envvars
        is_as_inherited = value == initial and not is_declared
        is_search_path = bool(_SEARCH_PATHS.fullmatch(name))
        # For a path on this machine, such as JAVA_HOME, the image's own value is the better one.
        is_path_here = not self._passes_all and value.startswith("/") and not self._site.is_named_in(value)
        if is_as_inherited and (is_path_here or _SET_BY_POOLKEEPER.fullmatch(name)):
            packer.set_default(name, value)
        elif is_search_path and not (self._passes_all or is_declared):
            packer.extend_search_path(name, value, initial or "")
        elif is_named and not is_search_path:
            packer.set_from_own_key(name, value)
        else:
            packer.set(name, value)

    @staticmethod
    def _require_within_size_limit(variables: Variables, values: Mapping[str, str]) -> None:
        size = sum(len(name) + len(value.encode()) for name, value in variables.secret_env.items())
        if size > _MAX_BYTES:
            largest = sorted(values, key=lambda name: len(values[name]), reverse=True)[:3]
            raise WorkflowError(
                f"the tasks' environment variables come to {size} bytes, and the limit is {_MAX_BYTES}. "
                f"The largest are {', '.join(largest)}. Unset some, or pass --poolkeeper-only-declared-env"
            )


class _Packer:
    """Writes the Secret's keys, and the script that turns them into variables."""

    def __init__(self, mount_paths: list[str]) -> None:
        longest_first = sorted(mount_paths, key=len, reverse=True)
        self._mount = re.compile(rf"(?:{'|'.join(map(re.escape, longest_first))})(?![\w.-])" if mount_paths else "(?!)")
        self._own_keys: dict[str, str] = {}
        self._lines: list[str] = []
        self._commands: list[str] = []
        # For names that a shell can't set, such as those of bash's exported functions.
        self._env_arguments: list[str] = []

    def set_from_own_key(self, name: str, value: str) -> None:
        """Gives the variable its own key in the Secret if possible, so that the operator masks even a short value."""
        is_allowed = _SHELL_NAME.fullmatch(name) and not _SET_BY_POOLKEEPER.fullmatch(name)
        if is_allowed and _is_text(value) and not self._mount.search(value) and len(self._own_keys) < _MAX_OWN_KEYS:
            self._own_keys[name] = value
        else:
            self.set(name, value)

    def set(self, name: str, value: str) -> None:
        if _SHELL_NAME.fullmatch(name):
            self._commands.append(f'export {name}="{self._expansion(value)}"')
        elif _is_text(name):
            holder = f"_pk_value{len(self._env_arguments)}"
            self._commands.append(f'{holder}="{self._expansion(value)}"')
            self._env_arguments.append(f'{shlex.quote(name)}="${holder}"')

    def set_default(self, name: str, value: str) -> None:
        """Sets the variable only if the task doesn't have it already."""
        if _SHELL_NAME.fullmatch(name):
            self._commands.append(f'[ -n "${{{name}+set}}" ] || export {name}="{self._expansion(value)}"')

    def extend_search_path(self, name: str, value: str, initial: str) -> None:
        """Adds to the task's own path what the Snakefile added to this machine's."""
        entries = value.split(":")
        old = set(initial.split(":")) - {""}
        first_old = next((index for index, entry in enumerate(entries) if entry in old), len(entries))
        before = ":".join(entries[:first_old])
        after = ":".join(entry for entry in entries[first_old:] if entry not in old)
        if before:
            self._commands.append(f'export {name}="{self._expansion(before)}${{{name}:+:${name}}}"')
        if after:
            self._commands.append(f'export {name}="${{{name}:+${name}:}}{self._expansion(after)}"')

    def unset(self, names: Iterable[str]) -> None:
        self._commands += [f"unset {name}" for name in sorted(names) if _SHELL_NAME.fullmatch(name)]

    def _expansion(self, value: str) -> str:
        """Shell text that expands to the value, for use between double quotes."""
        return "\n".join("${TASK_STORAGE}".join(map(self._line, self._mount.split(line))) for line in value.split("\n"))

    def _line(self, text: str) -> str:
        if not text:
            return ""
        variable = f"${{{len(self._lines) + 1}}}"
        if _is_text(text):
            self._lines.append(text)
            return variable
        self._lines.append("".join(f"\\0{byte:03o}" for byte in os.fsencode(text)))
        return f'$(printf %b "{variable}")'

    def finish(self, start: str) -> Variables:
        lines = []
        secret_env = dict(self._own_keys)
        if self._lines:
            secret_env[_PACKED] = "\n".join(self._lines)
            # Each line becomes an argument, since none is empty. `read` would take a system call for each byte.
            lines += ["set -f", "IFS='\n'", f"set -- ${_PACKED}", "set +f", f"unset IFS {_PACKED}"]
        through_env = f"env -- {' '.join(self._env_arguments)} " if self._env_arguments else ""
        lines += [*self._commands, "set --", f'_pk_exec() {{ exec {through_env}"$@"; }}']
        return Variables(start + "\n".join(lines) + "\n", secret_env)


def _is_text(value: str) -> bool:
    """Whether the value is valid UTF-8. Python holds any other byte as a surrogate."""
    return not re.search("[\ud800-\udfff]", value)
