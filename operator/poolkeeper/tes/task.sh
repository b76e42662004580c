# Runs one TES task in its container. script.py adds the task's own functions below, and the call of _tes_main.
# The script's path is JOB_FOLDER/INDEX.sh. job_folder.py lists the other files there, and reads the result.

_tes_own=${0%.sh}
_tes_started=${0%/*}/started/${_tes_own##*/}
_tes_child= _tes_watcher= _tes_tmp= _tes_code=0
_tes_newline='
'

# _tes_record KIND FIELD...: adds to the result.
_tes_record() {
  printf '%s\000' "$@" >>"$_tes_tmp/records" || exit 1
}

# _tes_record_type PATH: says whether an input or output has turned out to be a file or a folder.
_tes_record_type() {
  if [ -d "$1" ]; then _tes_record type "$1" DIRECTORY; else _tes_record type "$1" FILE; fi
}

# _tes_finish EXIT_CODE: the result appears whole or not at all, and only after the outputs.
_tes_finish() {
  _tes_exit_code=$1
  # The launcher gives these codes meanings of its own. The result has the true one.
  case $1 in 21[0-4]) _tes_exit_code=1;; esac
  { echo "$_tes_exit_code" && cat "$_tes_tmp/records"; } >"$_tes_tmp/result" &&
    cp -f "$_tes_tmp/result" "$_tes_own.draft" && mv -f "$_tes_own.draft" "$_tes_own.result" || exit 1
  rm -f "$_tes_started" "$_tes_own.publishing"
  exit "$_tes_exit_code"
}

# _tes_report MESSAGE: makes the task end with SYSTEM_ERROR.
_tes_report() {
  printf 'poolkeeper: %s\n' "$1" >&2
  _tes_record error "$1"
  true >"$_tes_tmp/has-error"
}

_tes_fail() {
  _tes_report "$1"
  _tes_finish 1
}

# _tes_do WHAT COMMAND...: fails the task if the command fails.
_tes_do() {
  _tes_what=$1
  shift
  _tes_said=$("$@" 2>&1) || _tes_fail "can't $_tes_what: ${_tes_said%%"$_tes_newline"*}"
}

_tes_require_scratch() {
  for _tes_entry in "$1"/* "$1"/.[!.]*; do
    [ -d "$1" ] && [ ! -e "$_tes_entry" ] ||
      _tes_fail "$1 is not an empty volume; in the sandbox, tasks get volumes only with --containers"
  done
}

_tes_make_folder() {
  [ -d "$1" ] || _tes_do "make the folder $1 (if the image's user isn't root, list it in volumes)" mkdir -p "$1"
}

# _tes_make_room PATH: prepares for an input, which must not land on the storage, where other tasks would see it.
_tes_make_room() {
  case $1 in "$TASK_STORAGE"/*) _tes_fail "the input's path $1 is inside the pool's storage; choose another";; esac
  _tes_make_folder "${1%/*}/"
}

_tes_print_to() { printf %s "$2" >"$1"; }

# _tes_write_input PATH CONTENT
_tes_write_input() {
  _tes_make_room "$1"
  _tes_do "write the input $1" _tes_print_to "$1" "$2"
  _tes_record_type "$1"
}

# _tes_copy_input PATH PATH_ON_STORAGE URL: what is there decides between a file and a folder, not the input's type.
_tes_copy_input() {
  _tes_source=$TASK_STORAGE/$2
  [ -e "$_tes_source" ] || _tes_fail "the input $3 does not exist"
  [ ! "$_tes_source" -ef "$1" ] || return 0
  _tes_make_room "$1"
  if [ -d "$_tes_source" ]; then
    _tes_make_folder "$1"
    _tes_do "copy the input $3" cp -fRL "$_tes_source/." "$1"
  else
    [ ! -d "$1" ] || _tes_fail "the input $3 is a file, but its path $1 is a folder"
    _tes_do "copy the input $3" cp -fL "$_tes_source" "$1"
  fi
  _tes_record_type "$1"
}

_tes_tail() { [ ! -f "$1" ] || tail -c 2048 "$1" | tr -d '\000'; }

# _tes_run WORKDIR STDIN STDOUT STDERR COMMAND...: returns the command's exit code.
_tes_run() {
  _tes_workdir=$1 _tes_in=${2:-/dev/null} _tes_out=${3:-$_tes_tmp/stdout} _tes_err=${4:-$_tes_tmp/stderr}
  shift 4
  _tes_began=$(date +%s)
  # In the background, so that a signal ends the wait.
  (
    if [ "$_tes_err" = "$_tes_out" ]; then exec >"$_tes_out" 2>&1; else exec >"$_tes_out" 2>"$_tes_err"; fi
    [ -z "$_tes_workdir" ] || cd "$_tes_workdir" || exit 126
    exec "$@" <"$_tes_in"
  ) &
  _tes_child=$!
  wait "$_tes_child" 2>/dev/null
  _tes_status=$?
  _tes_child=
  [ "$_tes_status" = 0 ] || _tes_code=$_tes_status
  _tes_record executor "$_tes_status" "$_tes_began" "$(date +%s)" "$(_tes_tail "$_tes_out")" "$(_tes_tail "$_tes_err")"
  # A stream that the client put in a file may be data, so only a failure shows its end in the task's log.
  if [ "$_tes_out" = "$_tes_tmp/stdout" ]; then cat "$_tes_out"; fi
  if [ "$_tes_err" = "$_tes_tmp/stderr" ]; then cat "$_tes_err"; elif [ "$_tes_status" != 0 ]; then _tes_tail "$_tes_err"; fi >&2
  return "$_tes_status"
}

# _tes_aim_at PREFIX PATH_ON_STORAGE URL: says where the next outputs go, once PREFIX is cut from their paths.
_tes_aim_at() {
  _tes_prefix=$1 _tes_target=$2 _tes_url=$3
}

# _tes_add_output PATH [FOLDER_ABOVE...]: lists a file, or a folder and all in it. A missing output is no error.
# Links are followed, since what they point to goes with the container, except for links back to a folder above.
_tes_add_output() {
  [ -f "$1" ] || [ -d "$1" ] || return 0
  case $1 in *"$_tes_newline"*) _tes_report "the output $1 has a line break in its name; rename it"; return;; esac
  ! _tes_is_loop "$@" || return 0
  [ $# != 1 ] || _tes_record_type "$1"
  _tes_rest=${1#"$_tes_prefix"}
  case $_tes_rest in "" | /*) ;; *) _tes_rest=/$_tes_rest;; esac
  [ -d "$1" ] || _tes_is_first_for "$1" "$_tes_tmp/targets/$_tes_target$_tes_rest" || return 0
  printf '%s\n' "$1" "$_tes_target$_tes_rest" "$_tes_url" "$_tes_rest" >>"$_tes_tmp/outputs" || exit 1
  [ -d "$1" ] || return 0
  [ -r "$1" ] && [ -x "$1" ] || _tes_report "can't read the output folder $1"
  for _tes_entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do _tes_add_output "$_tes_entry" "$@"; done
}

# _tes_is_first_for FILE NOTE: notes the file that goes to a URL. Several patterns may match it, but it is copied once.
_tes_is_first_for() {
  if [ -f "$2" ] && IFS= read -r _tes_first <"$2"; then
    [ "$_tes_first" -ef "$1" ] || _tes_report "the outputs $_tes_first and $1 have the same URL"
    return 1
  fi
  # If no note can be made, the URL is also a folder's, and the copy will say so.
  { [ -d "${2%/*}" ] || mkdir -p "${2%/*}"; printf '%s\n' "$1" >"$2"; } 2>/dev/null
  return 0
}

# _tes_is_loop PATH FOLDER_ABOVE...
_tes_is_loop() {
  [ -d "$1" ] || return 1
  _tes_folder=$1
  shift
  for _tes_above; do [ ! "$_tes_folder" -ef "$_tes_above" ] || return 0; done
  return 1
}

# _tes_add_matches FOLDER LAST_LEVEL DEEP_LEVELS: lists the outputs whose every name _tes_matches accepts as LEVEL/NAME.
# A deep level stands for any number of folders.
_tes_add_matches() {
  _tes_last_level=$2 _tes_deep_levels=" $3 "
  _tes_search 0 "$1" || exit
}

# _tes_search LEVEL FOLDER [FOLDER_ABOVE...]: a subshell, so that each call has its own variables.
_tes_search() (
  _tes_level=$1 _tes_next=$(($1 + 1))
  shift
  case $_tes_deep_levels in *" $_tes_level "*)
    _tes_search "$_tes_next" "$@" || exit
    _tes_next=$_tes_level;;
  esac
  for _tes_found in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    _tes_matches "$_tes_level/${_tes_found##*/}" || continue
    if [ "$_tes_level" = "$_tes_last_level" ]; then
      _tes_add_output "$_tes_found" "$@"
    elif [ -d "$_tes_found" ] && ! _tes_is_loop "$_tes_found" "$@"; then
      _tes_search "$_tes_next" "$_tes_found" "$@" || exit
    fi
  done
  exit 0
)

_tes_read_output() {
  IFS= read -r _tes_source && IFS= read -r _tes_target && IFS= read -r _tes_url && IFS= read -r _tes_rest
}

# First notes the files that are new, so that the next try can remove them if this one is preempted half way.
_tes_publish() {
  while _tes_read_output; do
    [ -e "$TASK_STORAGE/$_tes_target" ] || printf '%s\n' "$_tes_target"
  done <"$_tes_tmp/outputs" >"$_tes_tmp/new"
  [ ! -s "$_tes_tmp/new" ] || _tes_do "write to the storage" cp -f "$_tes_tmp/new" "$_tes_own.publishing"
  while _tes_read_output; do
    _tes_said=$(_tes_copy_output "$_tes_source" "$TASK_STORAGE/$_tes_target" 2>&1) || {
      _tes_report "can't publish $_tes_source: ${_tes_said%%"$_tes_newline"*}"
      continue
    }
    [ -d "$_tes_source" ] || _tes_record output "$_tes_said" "$_tes_source" "$_tes_url" "$_tes_rest"
  done <"$_tes_tmp/outputs"
}

# _tes_copy_output SOURCE TARGET: prints the size of a file.
_tes_copy_output() {
  if [ -d "$1" ]; then mkdir -p "$2"; return; fi
  if [ -d "$2" ]; then echo "its URL is a folder"; return 1; fi
  [ -d "${2%/*}" ] || mkdir -p "${2%/*}" || return
  # cp would write through a link, into whatever file that points to.
  [ "$1" -ef "$2" ] || { { [ ! -L "$2" ] || rm "$2"; } && cp -fL "$1" "$2"; } || return
  stat -L -c %s "$1" 2>/dev/null || :
}

# A folder is listed before what it holds, so the list is turned round.
_tes_undo_earlier_try() {
  [ -f "$_tes_own.publishing" ] || return 0
  _tes_folders=
  while IFS= read -r _tes_target; do
    if [ -d "$TASK_STORAGE/$_tes_target" ]; then
      _tes_folders=$_tes_target$_tes_newline$_tes_folders
    else
      _tes_do "remove what a preempted try had published" rm -f "$TASK_STORAGE/$_tes_target"
    fi
  done <"$_tes_own.publishing"
  printf %s "$_tes_folders" | while IFS= read -r _tes_target; do rmdir "$TASK_STORAGE/$_tes_target" 2>/dev/null; done
}

_tes_stop_if_cancelled() {
  [ ! -e "$_tes_own.cancelled" ] || exit 143
}

# Google can't end one task of a Batch job, so the task itself looks for the sign.
_tes_watch() {
  while sleep 5 && kill -0 $$; do [ ! -e "$_tes_own.cancelled" ] || kill -s TERM $$; done
}

_tes_clean_up() {
  [ -z "$_tes_child" ] || kill -s TERM "$_tes_child"
  [ -z "$_tes_watcher" ] || kill -s KILL "$_tes_watcher"
  [ -z "$_tes_tmp" ] || rm -rf "$_tes_tmp"
} 2>/dev/null

# _tes_main NAME EXIT_CODE_FILE
_tes_main() {
  # A try can be lost after it has written its result. The task must not run again then.
  if [ -f "$_tes_own.result" ] && read -r _tes_code <"$_tes_own.result"; then exit "$_tes_code"; fi
  _tes_stop_if_cancelled
  # A try that is told to stop leaves no result, so it runs again if that was a preemption.
  trap 'exit 143' TERM HUP
  trap _tes_clean_up EXIT
  _tes_tmp=$(mktemp -d) && true >"$_tes_tmp/records" && true >"$_tes_tmp/outputs" || exit 1
  { [ -d "${_tes_started%/*}" ] || mkdir -p "${_tes_started%/*}"; } && true >"$_tes_started" || exit 1
  _tes_watch >/dev/null 2>&1 &
  _tes_watcher=$!
  _tes_undo_earlier_try
  _tes_stage_inputs
  _tes_run_executors || _tes_record failed
  if [ "$_tes_code" = 0 ] && [ -f "$2" ]; then
    read -r _tes_code <"$2"
    case $_tes_code in [0-9] | [1-9][0-9] | 1[0-9][0-9]) ;; *) _tes_code=1;; esac
  fi
  _tes_stop_if_cancelled
  _tes_find_outputs
  _tes_publish
  [ "$_tes_code" = 0 ] || printf 'poolkeeper: %s exited with code %s\n' "${1:-the task}" "$_tes_code" >&2
  [ ! -e "$_tes_tmp/has-error" ] || _tes_code=1
  _tes_finish "$_tes_code"
}

