"""The shell script around a job's command, which lays its `files`, provides its checkpoint and publishes its `outputs`.

It is the same text on every backend and for every job. All that differs reaches it in variables, so no text of a
user's is ever read as shell.
"""

import base64
import hashlib
import re
from pathlib import PurePosixPath

from poolkeeper.api.storage import OWN_FOLDER
from poolkeeper.scheduling.task import TaskSpec

# The try succeeded, and had no file to publish. An exit code is all that every backend reports of each try.
NOTHING_PUBLISHED_EXIT_CODE = 212
STAGING_EXIT_CODE = 213
# Another task of the job has published other bytes under one of the try's paths.
CONFLICT_EXIT_CODE = 214
PEAK_WORDS = "poolkeeper: peak memory"
_STAGING_WORDS = "poolkeeper: staging failed:"
PEAK_LINE = re.compile(rf"{PEAK_WORDS} (?:(?P<kib>[0-9]{{1,12}}) KiB|unknown)\n?")
STAGING_LINE = re.compile(rf"^{_STAGING_WORDS} (?P<cause>.*)\n?", re.MULTILINE)

# Variables that a backend may set. A folder for the try's scratch files, in place of /tmp:
SCRATCH = "POOLKEEPER_SCRATCH"
# Not empty if the try is a process group that the backend signals and measures by itself.
SUPERVISED = "POOLKEEPER_SUPERVISED"

# Docker reads no longer variable from a file than 64 KiB.
_BYTES_A_VARIABLE = 24_000

_SET_UP = rf"""
_pk_newline='
' _pk_child= _pk_stage= _pk_stopped= _pk_supervised=${{{SUPERVISED}-}} _pk_outputs=${{POOLKEEPER_OUTPUTS-}}
_pk_fail() {{ printf '\n{_STAGING_WORDS} %s\n' "$1" >&2; exit {STAGING_EXIT_CODE}; }}
_pk_do() {{
  _pk_what=$1; shift
  _pk_said=$("$@" 2>&1) || _pk_fail "can't $_pk_what: ${{_pk_said%%"$_pk_newline"*}}"
}}
_pk_do "make a scratch folder" mktemp -d "${{{SCRATCH}:-${{TMPDIR:-/tmp}}}}/poolkeeper.XXXXXX"
_pk_dir=${{_pk_said##*"$_pk_newline"}}
"""

# A signal goes on to the command. Before and after it, one that asks us to stop does so.
# Most shells make a command in the background ignore INT and QUIT for good, so those two go on as TERM.
_SIGNALS = r"""
_pk_signal() {
  _pk_woken=1 _pk_stopped=${2:-$_pk_stopped}
  if [ -z "$_pk_child" ]; then [ -z "${2-}" ] || exit "$2"
  elif [ -z "$_pk_supervised" ]; then kill -s "$1" "$_pk_child" 2>/dev/null; fi
}
trap '_pk_signal TERM 143' TERM; trap '_pk_signal TERM 130' INT; trap '_pk_signal TERM 131' QUIT
trap '_pk_signal HUP 129' HUP; trap '_pk_signal USR1' USR1; trap '_pk_signal USR2' USR2
trap '_pk_undo; cd /; chmod -R u+rwX "$_pk_dir" 2>/dev/null; rm -rf "$_pk_dir" 2>/dev/null' EXIT
"""

# Results are copied to a staging folder on the storage, listed, and then moved into place. A file that is listed and no
# longer staged was moved by a try that didn't finish.
_UNDO = r"""
_pk_undo() {
  [ -d "$_pk_stage" ] || return 0
  [ ! -f "$_pk_stage/list" ] || while IFS= read -r _pk_name; do
    case /$_pk_name in */../*|*/) continue;; esac
    [ -e "$_pk_stage/files/$_pk_name" ] || rm -f "$_pk_target/$_pk_name"
  done <"$_pk_stage/list"
  rm -f "$_pk_stage/list" && rm -rf "$_pk_stage"
} 2>/dev/null
"""

_LAY_FILES = r"""
if [ -n "${POOLKEEPER_PATH_0-}" ]; then
  _pk_do "make $_pk_dir/work" mkdir "$_pk_dir/work"
  cd "$_pk_dir/work"
  _pk_lay() { { [ -d "${1%/*}" ] || mkdir -p "${1%/*}"; } && printf %s "$2" | base64 -d >>"$1"; }
  _pk_n=0
  while eval "_pk_name=\${POOLKEEPER_PATH_$_pk_n-} _pk_data=\${POOLKEEPER_DATA_$_pk_n-}"; [ -n "$_pk_name" ]; do
    unset "POOLKEEPER_PATH_$_pk_n" "POOLKEEPER_DATA_$_pk_n"
    _pk_do "write $_pk_name" _pk_lay "./$_pk_name" "$_pk_data"
    _pk_n=$((_pk_n + 1))
  done
  _pk_do "make the files executable" chmod -R 755 .
fi
"""

# The storage is tried first, so that a task doesn't run for hours only to find it closed.
_PREPARE_STORAGE = rf"""
if [ -n "$_pk_outputs${{POOLKEEPER_CHECKPOINTS-}}" ]; then
  [ -d "${{POOLKEEPER_STORAGE-}}" ] || _pk_fail "the storage is not mounted at ${{POOLKEEPER_STORAGE-}}"
fi
_pk_checkpoint=
if [ -n "${{POOLKEEPER_CHECKPOINTS-}}" ]; then
  _pk_checkpoint=$POOLKEEPER_STORAGE/{OWN_FOLDER}/checkpoints/$POOLKEEPER_CHECKPOINTS-$TASK_INDEX
  _pk_do "write to the storage, for the checkpoint" mkdir -p "$_pk_checkpoint"
  export TASK_CHECKPOINT="$_pk_checkpoint"
fi
if [ -n "$_pk_outputs" ]; then
  _pk_target=$POOLKEEPER_STORAGE/$_pk_outputs
  _pk_stage=$POOLKEEPER_STORAGE/{OWN_FOLDER}/staging/$POOLKEEPER_STAGE-$TASK_INDEX
  _pk_undo
  _pk_do "write to the storage, for $_pk_outputs" mkdir -p "$_pk_stage"
  rmdir "$_pk_stage" 2>/dev/null
  [ -n "${{POOLKEEPER_OWN_OUTPUT-}}" ] || export TASK_OUTPUT="$_pk_dir/output"
  _pk_do "make $TASK_OUTPUT" mkdir -p -- "$TASK_OUTPUT"
fi
unset POOLKEEPER_STORAGE POOLKEEPER_STAGE POOLKEEPER_OUTPUTS POOLKEEPER_OWN_OUTPUT POOLKEEPER_CHECKPOINTS
unset {SCRATCH} {SUPERVISED}
"""

# A shell gives a command in the background no input, unless told otherwise.
# The sampler adds up the resident memory of the command and its descendants. A cgroup's figure would count the cache.
_RUN = rf"""
_pk_add() {{
  while read -r _pk_key _pk_kib _pk_rest; do
    case $_pk_key in
      VmRSS:) _pk_now=$((_pk_now + _pk_kib));;
      VmHWM:) [ "$_pk_kib" -le "$_pk_most" ] || _pk_most=$_pk_kib;;
    esac
  done <"/proc/$1/status"
  for _pk_pid in $(cat /proc/"$1"/task/*/children); do _pk_add "$_pk_pid"; done
}}
_pk_sample() {{
  _pk_peak=0 _pk_n=0
  while sleep $((_pk_n < 60 ? 1 : 5)) && [ -d "/proc/$_pk_child" ]; do
    _pk_now=0 _pk_most=0 _pk_n=$((_pk_n + 1))
    _pk_add "$_pk_child"
    [ "$_pk_now" -le "$_pk_most" ] || _pk_most=$_pk_now
    [ "$_pk_most" -le "$_pk_peak" ] || {{ _pk_peak=$_pk_most; echo "$_pk_peak KiB" >>"$_pk_dir/peak"; }}
  done
}}
{{ (trap - INT QUIT; exec "$@") <&9 9<&- & }} 9<&0
_pk_child=$! _pk_code=127
if [ -z "$_pk_supervised" ]; then echo unknown >"$_pk_dir/peak"; _pk_sample >/dev/null 2>&1 & _pk_sampler=$!; fi
while _pk_woken=; wait "$_pk_child" 2>/dev/null; _pk_got=$?
  [ "$_pk_got" = 127 ] || _pk_code=$_pk_got
  [ -n "$_pk_woken" ]
do :; done
_pk_child=
if [ -z "$_pk_supervised" ]; then
  kill "$_pk_sampler"; wait "$_pk_sampler"
  while read -r _pk_line; do _pk_peak=$_pk_line; done <"$_pk_dir/peak"
fi 2>/dev/null
[ -n "$_pk_supervised" ] || echo "{PEAK_WORDS} ${{_pk_peak-unknown}}" >&2
"""

# A command that was told to stop has not finished, even if it then exits with 0.
_PUBLISH = r"""
[ "$_pk_code" = 0 ] && [ -n "$_pk_outputs$_pk_checkpoint" ] || exit "$_pk_code"
[ -z "$_pk_stopped" ] || exit "$_pk_stopped"
_pk_succeed() { [ -z "$_pk_checkpoint" ] || { chmod -R u+rwX "$_pk_checkpoint"; rm -rf "$_pk_checkpoint"; }; exit 0; }
[ -n "$_pk_outputs" ] || _pk_succeed
_pk_list() {
  for _pk_name in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    [ -e "$_pk_name" ] || continue
    case $_pk_name in *"$_pk_newline"*) echo "a name holds a line break: $_pk_name" >&2; return 1;; esac
    if [ -d "$_pk_name" ]; then printf '%s/\n' "${_pk_name#./}" && _pk_list "$_pk_name" || return
    else printf '%s\n' "${_pk_name#./}" || return; fi
  done
}
_pk_write_list() { cd "$_pk_stage/files" && _pk_list . >"$_pk_stage/list"; }
chmod -R u+rwX -- "$TASK_OUTPUT" 2>/dev/null
_pk_do "write to the storage, for $_pk_outputs" mkdir -p "$_pk_stage/files" "$_pk_target"
_pk_do "copy the results for $_pk_outputs" cp -RL -- "$TASK_OUTPUT/." "$_pk_stage/files"
_pk_do "list the results for $_pk_outputs" _pk_write_list
while IFS= read -r _pk_name; do
  case $_pk_name in
    */) _pk_do "make $_pk_outputs/$_pk_name" mkdir -p "$_pk_target/$_pk_name";;
    *) [ ! -d "$_pk_target/$_pk_name" ] || _pk_fail "can't write $_pk_outputs/$_pk_name: a folder has that name"
       _pk_do "write $_pk_outputs/$_pk_name" mv -f "$_pk_stage/files/$_pk_name" "$_pk_target/$_pk_name";;
  esac
done <"$_pk_stage/list" || _pk_fail "can't read the list of results for $_pk_outputs"
_pk_do "finish $_pk_outputs" rm -f "$_pk_stage/list"
_pk_succeed
"""

_PARTS = (_SET_UP, _UNDO, _SIGNALS, _LAY_FILES, _PREPARE_STORAGE, _RUN, _PUBLISH)
SCRIPT = "".join(part.lstrip("\n") for part in _PARTS)


def ending(task: TaskSpec) -> str:
    """Shell text that runs "$@", to follow any lines of a backend's own."""
    return SCRIPT if task.needs_launcher else 'exec "$@"'


def job_variables(task: TaskSpec, job_uid: str) -> dict[str, str]:
    """The same for every task of one run of a job. With large `files`, they come to 700 kB."""
    assert task.inputs
    pieces = [
        (path, content[start : start + _BYTES_A_VARIABLE])
        for path, content in task.inputs.files.items()
        for start in range(0, max(1, len(content)), _BYTES_A_VARIABLE)
    ]
    variables = {}
    for number, (path, piece) in enumerate(pieces):
        variables[f"POOLKEEPER_PATH_{number}"] = path
        variables[f"POOLKEEPER_DATA_{number}"] = base64.b64encode(piece).decode()
    if task.outputs is not None:
        folder = variables["POOLKEEPER_OUTPUTS"] = str(PurePosixPath(task.outputs))
        variables["POOLKEEPER_STAGE"] = f"{job_uid}-{hashlib.sha256(folder.encode()).hexdigest()[:8]}"
        if "TASK_OUTPUT" in task.variable_names:
            variables["POOLKEEPER_OWN_OUTPUT"] = "1"
    if task.checkpoints and "TASK_CHECKPOINT" not in task.variable_names:
        variables["POOLKEEPER_CHECKPOINTS"] = job_uid
    return variables


def storage_variables(task: TaskSpec, mount_path: str) -> dict[str, str]:
    """For every task of a pool that has storage, with or without a launcher."""
    variables = {} if "TASK_STORAGE" in task.variable_names else {"TASK_STORAGE": mount_path}
    return variables | {"POOLKEEPER_STORAGE": mount_path} if task.needs_storage else variables
