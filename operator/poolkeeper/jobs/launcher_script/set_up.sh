# What the other parts share. Every name starts with _pk_, so that none replaces a variable of the task's.

_pk_newline='
'
_pk_supervised=${POOLKEEPER_SUPERVISED-}
_pk_child= _pk_stopped= _pk_outputs= _pk_checkpoint= _pk_try= _pk_failed=

# _pk_fail MESSAGE [EXIT_CODE]
_pk_fail() {
  printf '\npoolkeeper: staging failed: %s\n' "$1" >&2
  exit "${2:-213}"
}

# _pk_do WHAT COMMAND...: runs the command in a subshell, leaves its output in _pk_said, and fails the try on an error.
_pk_do() {
  _pk_what=$1
  shift
  _pk_said=$("$@" 2>&1) || _pk_fail "can't $_pk_what: ${_pk_said%%"$_pk_newline"*}"
}

# _pk_among INDEX RANGES: whether the index is in ranges such as 0-5,9.
_pk_among() {
  _pk_rest=${2:+$2,}
  while [ -n "$_pk_rest" ]; do
    _pk_range=${_pk_rest%%,*}
    _pk_rest=${_pk_rest#*,}
    [ "$1" -lt "${_pk_range%-*}" ] || [ "$1" -gt "${_pk_range#*-}" ] || return 0
  done
  return 1
}

# _pk_each PATHS FUNCTION: calls the function with each line of PATHS.
_pk_each() {
  IFS=$_pk_newline
  set -f
  for _pk_path in $1; do
    set +f
    "$2" "$_pk_path" || return
  done
  set +f
}

# _pk_batches all|by-folder PATHS COMMAND...: runs the command on batches of paths, like xargs, which some images lack.
_pk_batches() {
  _pk_by=$1 _pk_lines=$2 _pk_batch= _pk_n=0
  shift 2
  IFS=$_pk_newline
  set -f
  for _pk_path in $_pk_lines; do
    [ "$_pk_by" = all ] || _pk_by=${_pk_path%/*}
    if [ -n "$_pk_batch" ] && { [ "$_pk_n" = 200 ] || [ "$_pk_by" != "$_pk_last" ]; }; then
      "$@" $_pk_batch || return
      _pk_batch= _pk_n=0
    fi
    _pk_batch=$_pk_batch$_pk_newline$_pk_path _pk_n=$((_pk_n + 1)) _pk_last=$_pk_by
  done
  [ -z "$_pk_batch" ] || "$@" $_pk_batch || return
  set +f
}

# _pk_each_line FILE FUNCTION: calls the function with each path in the file.
# Any task can write to the file, so paths that climb out of the storage are skipped.
_pk_each_line() {
  while IFS= read -r _pk_path; do
    case $_pk_path/ in */../*) ;; ./*) "$2" "$_pk_path" || return;; esac
  done <"$1"
}

# _pk_list FOLDER: prints the folder's files, then what its subfolders hold, and then the folder with a final slash.
# The other arguments are the folders above it, so that a link to one of them is not followed.
_pk_list() {
  set +f
  for _pk_name in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    case $_pk_name in *"$_pk_newline"*) echo "a name holds a line break: $_pk_name" >&2; return 1;; esac
    [ ! -e "$_pk_name" ] || [ -d "$_pk_name" ] || printf '%s\n' "$_pk_name"
  done
  for _pk_name in "$1"/*/ "$1"/.[!.]*/ "$1"/..?*/; do
    [ -d "$_pk_name" ] || continue
    [ -z "${_pk_skips_links-}" ] || [ ! -L "${_pk_name%/}" ] || continue
    for _pk_above; do [ ! "$_pk_name" -ef "$_pk_above" ] || continue 2; done
    _pk_list "${_pk_name%/}" "$@" || return
  done
  printf '%s/\n' "$1"
}
_pk_if_file() { case $1 in */) ;; *) printf '%s\n' "$1";; esac; }
_pk_if_folder() { case $1 in */) printf '%s\n' "$1";; esac; }

_pk_remove_tree() {
  rm -rf "$@" 2>/dev/null || { chmod -R u+rwX "$@" 2>/dev/null; rm -rf "$@"; }
}

_pk_do "make a scratch folder" mktemp -d "${POOLKEEPER_SCRATCH:-${TMPDIR:-/tmp}}/poolkeeper.XXXXXX"
_pk_dir=${_pk_said##*"$_pk_newline"}
case $_pk_dir in /*) ;; *) _pk_dir=$PWD/$_pk_dir;; esac
