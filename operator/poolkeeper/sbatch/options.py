"""Reads sbatch's options, and sorts out those that we skip and those that we refuse."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from poolkeeper.api.conditions import Problem, Reason

_SHORT_NAMES = {
    "a": "array",
    "A": "account",
    "b": "begin",
    "B": "extra-node-info",
    "c": "cpus-per-task",
    "C": "constraint",
    "d": "dependency",
    "D": "chdir",
    "e": "error",
    "G": "gpus",
    "H": "hold",
    "i": "input",
    "J": "job-name",
    "k": "no-kill",
    "L": "licenses",
    "m": "distribution",
    "M": "clusters",
    "n": "ntasks",
    "N": "nodes",
    "o": "output",
    "O": "overcommit",
    "p": "partition",
    "q": "qos",
    "Q": "quiet",
    "s": "oversubscribe",
    "S": "core-spec",
    "t": "time",
    "v": "verbose",
    "w": "nodelist",
    "W": "wait",
    "x": "exclude",
}
_OTHER_NAMES = {"tasks-per-node": "ntasks-per-node", "workdir": "chdir"}
_HONOURED = (
    *("array", "chdir", "cpus-per-gpu", "cpus-per-task", "dependency", "error", "export", "gpus", "gpus-per-node"),
    *("gpus-per-task", "gres", "hold", "job-name", "mem", "mem-per-cpu", "mem-per-gpu", "no-requeue", "nodes"),
    *("ntasks", "ntasks-per-node", "open-mode", "output", "partition", "requeue", "time", "tmp"),
)
# These say where, when or for whom a job runs, or who is told. None of them changes what the script does.
SKIPPED = (
    *("account", "acctg-freq", "clusters", "comment", "constraint", "contiguous", "core-spec", "cores-per-socket"),
    *("cpu-freq", "deadline", "distribution", "exclude", "exclusive", "extra-node-info", "get-user-env", "gpu-bind"),
    *("gpu-freq", "gres-flags", "hint", "kill-on-invalid-dep", "licenses", "mail-type", "mail-user", "mem-bind"),
    *("mincpus", "network", "nice", "no-kill", "nodelist", "ntasks-per-core", "ntasks-per-socket", "overcommit"),
    *("oversubscribe", "parsable", "prefer", "priority", "profile", "propagate", "qos", "quiet", "reservation"),
    *("sockets-per-node", "spread-job", "switches", "threads-per-core", "time-min", "use-min-nodes", "verbose"),
    *("wait", "wait-all-nodes", "wckey"),
)
_REFUSED = {
    "begin": "a job starts as soon as it can; use --hold, and later: poolkeeper set JOB --resume",
    "container": "name the image with --image",
    "container-image": "name the image with --image",
    "input": "tasks have no standard input; read the file in the script",
    "signal": "no signal comes ahead of the time limit; tasks get SIGTERM at the limit, and see --checkpoint-every",
}
# These take no value, or take one only after an equals sign.
_WITHOUT_VALUE = (
    *("contiguous", "exclusive", "get-user-env", "hold", "nice", "no-kill", "no-requeue", "overcommit"),
    *("oversubscribe", "parsable", "propagate", "quiet", "requeue", "spread-job", "use-min-nodes", "verbose", "wait"),
)
_ALL_NAMES = (*_HONOURED, *SKIPPED, *_REFUSED, *_OTHER_NAMES)


class Option(NamedTuple):
    """One of sbatch's options, under its long name."""

    name: str
    value: str
    # Where the user wrote it, such as "run.sbatch, line 3".
    place: str

    def refused(self, why: object) -> Problem:
        written = f"--{self.name}={self.value}" if self.value else f"--{self.name}"
        return Problem(Reason.INVALID_SPEC, f"{self.place}: {written}: {why}")


def read_options(text: str, place: str) -> Iterator[Option]:
    """Reads the words after #SBATCH. As in Slurm, quotes group words, `#` starts a comment, and `$` is plain text."""
    try:
        # A line that was copied from a web page often has no-break spaces.
        words = iter(shlex.split(text.replace("\N{NO-BREAK SPACE}", " "), comments=True))
    except ValueError:
        raise Problem(Reason.INVALID_SPEC, f"{place}: a quote is not closed") from None
    for word in words:
        name, value = _split(word, place)
        if value is None:
            value = "" if name in _WITHOUT_VALUE else next(words, "")
        option = Option(name, value, place)
        if name in _REFUSED:
            raise option.refused(_REFUSED[name])
        if not value and name in _HONOURED and name not in _WITHOUT_VALUE:
            raise option.refused("it needs a value, with no space after the equals sign")
        yield option


def _split(word: str, place: str) -> tuple[str, str | None]:
    """The option's long name, and its value if that is in the same word."""
    if word in ("hetjob", "packjob"):
        raise Problem(Reason.INVALID_SPEC, f"{place}: a task runs on one node, so a job can't have several parts")
    if word.startswith("--"):
        written, equals, value = word[2:].partition("=")
        # sbatch takes the start of a name, if only one name starts so.
        matches = [written] if written in _ALL_NAMES else [name for name in _ALL_NAMES if name.startswith(written)]
        if len(matches) == 1:
            return _OTHER_NAMES.get(matches[0], matches[0]), value if equals else None
    elif word.startswith("-") and word[1:2] in _SHORT_NAMES:
        return _SHORT_NAMES[word[1]], word[2:] or None
    elif not word.startswith("-"):
        advice = "write --name=value, with two plain hyphens, and quote a value that has spaces"
        raise Problem(Reason.INVALID_SPEC, f"{place}: {word!r} is not an option; {advice}")
    message = f"{place}: {word.partition('=')[0]} is not an option that poolkeeper knows; correct or remove it"
    raise Problem(Reason.INVALID_SPEC, message)
