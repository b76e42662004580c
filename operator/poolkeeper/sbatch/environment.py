"""Chooses which of the submitter's variables a script gets, as sbatch's --export does."""

import os
import re
import shlex
from collections.abc import Collection, Mapping
from typing import NamedTuple

from poolkeeper.api.conditions import Problem, Reason

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# A shell, Slurm or poolkeeper sets these for each task.
_NEVER_PASSED = re.compile(
    r"TASK_(INDEX|COUNT|ATTEMPT|CPU|MEMORY|ITEM(_\w*)?|STORAGE|OUTPUT|CHECKPOINT)"
    r"|(POOLKEEPER|SLURM|SBATCH|_pk|_sb)_\w*|_|BASHOPTS|CUDA_VISIBLE_DEVICES|E?UID|HOSTNAME|IFS|OLDPWD|OPTIND|PPID"
    r"|PS[0-4]|PWD|SHELLOPTS|SHLVL"
)
# These describe the submitter's machine, and would be wrong on another.
_OF_THIS_MACHINE = re.compile(r"\w*PATH|\w*HOME|CONDA_\w*|LANG|LC_\w*|SHELL|TE?MP|TMPDIR|VIRTUAL_ENV|XDG_\w*")
_OF_EVERY_LOGIN = ("HOME", "USER", "LOGNAME", "SHELL")
_LOOKS_SECRET = re.compile(r"TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH|_PAT$|_PWD$", re.IGNORECASE)
_URL_WITH_PASSWORD = re.compile(r"://[^/@]*:[^/@]+@")
_SHORTEST_SECRET = 6
_MOST_SECRETS = 40
# Bash exports a function, such as `module`, as a variable with such a name.
_FUNCTION = re.compile(r"BASH_FUNC_(?P<name>[\w.:-]+)%%")
_MOST_BYTES = 60_000


class Export(NamedTuple):
    """The value of --export."""

    takes_all: bool
    # The variables that it names, with the value if it gives one.
    named: dict[str, str | None]

    @classmethod
    def of(cls, text: str) -> "Export":
        words = text.split(",")
        named: dict[str, str | None] = {}
        for word in words:
            name, equals, value = word.partition("=")
            if not _NAME.fullmatch(name):
                raise ValueError("write it like ALL, NONE or ALL,NAME=VALUE")
            if equals or name.upper() not in ("ALL", "NONE", "NIL"):
                named[name] = value if equals else None
        return cls(any(word.upper() == "ALL" for word in words), named)


class Passed(NamedTuple):
    """The submitter's variables that a job gets."""

    # For the job's `env`, where all who may read the job can see them.
    plain: dict[str, str]
    # For a Secret.
    private: dict[str, str]
    functions: dict[str, str]

    def has_function(self, name: str) -> bool:
        return f"BASH_FUNC_{name}%%" in self.functions

    def secret_env(self) -> dict[str, str]:
        """Most values go in one variable, as shell text. A Secret's values are masked in status, and a path must stay
        readable there. A value that looks secret gets a variable of its own, so that it is masked.
        """
        secret = [name for name, value in self.private.items() if _looks_secret(name, value)]
        env = {name: self.private[name] for name in secret[:_MOST_SECRETS]}
        others = {name: value for name, value in self.private.items() if name not in env}
        for variable, values in (("POOLKEEPER_SBATCH_ENV", others), ("POOLKEEPER_SBATCH_FUNCTIONS", self.functions)):
            if values:
                env[variable] = shlex.join(f"{name}={value}" for name, value in values.items())
        if (size := sum(len(value.encode()) for value in env.values())) > _MOST_BYTES:
            advice = "name those that the script needs, as in --sbatch=--export=PATH,SAMPLE"
            message = f"your variables come to {size} bytes, and a job takes {_MOST_BYTES}; {advice}"
            raise Problem(Reason.INVALID_ENV, message)
        return env


def _looks_secret(name: str, value: str) -> bool:
    if _URL_WITH_PASSWORD.search(value):
        return True
    return bool(_LOOKS_SECRET.search(name)) and len(value) >= _SHORTEST_SECRET and not os.path.exists(value)


def passed(
    export: Export, submitters: Mapping[str, str], used: Collection[str], stated: Collection[str], on_this_host: bool
) -> Passed:
    """On this host, ALL passes every variable. Elsewhere it passes only those that the script uses by name.

    `stated` are the names that the job has from flags, which win.
    """
    submitters = {**submitters, **{name: value for name, value in export.named.items() if value is not None}}
    wanted = set(export.named)
    plain = {}
    functions = {}
    if on_this_host:
        plain = {name: submitters[name] for name in _OF_EVERY_LOGIN if name in submitters}
    if on_this_host and export.takes_all:
        wanted |= {name for name in submitters if _NAME.fullmatch(name) and not _NEVER_PASSED.fullmatch(name)}
        functions = {name: text for name, text in submitters.items() if _FUNCTION.fullmatch(name)}
    elif export.takes_all:
        wanted |= {name for name in used if not (_NEVER_PASSED.fullmatch(name) or _OF_THIS_MACHINE.fullmatch(name))}
    private = {name: submitters[name] for name in sorted(wanted - {*plain, *stated}) if name in submitters}
    for name, value in (private | functions).items():
        # A byte that is not UTF-8 comes from the environment as a lone surrogate.
        if re.search("[\ud800-\udfff]", value):
            raise Problem(Reason.INVALID_ENV, f"the variable {name} is not UTF-8 text; unset it")
    return Passed({name: value for name, value in plain.items() if name not in stated}, private, functions)
