# Forwards signals to the command, and TERM to the command's descendants too.
# Before the command starts and after it ends, TERM, INT, QUIT and HUP end the launcher.
# Most shells make a command in the background ignore INT and QUIT for good, so those two are forwarded as TERM.

_pk_warned=

_pk_list_tree() {
  echo "$1"
  for _pk_pid in $(cat /proc/"$1"/task/*/children); do _pk_list_tree "$_pk_pid"; done
} 2>/dev/null

# _pk_is_alive PID: also leaves the process's parent, its group and the rest of its stat line in _pk_line.
_pk_is_alive() {
  read -r _pk_line <"/proc/$1/stat" || return
  _pk_line=${_pk_line##*) }
  [ "${_pk_line%% *}" != Z ] && _pk_line=${_pk_line#* }
} 2>/dev/null

# Waits up to 4 s for the processes that were sent TERM.
# A shell around the real program ends at once on TERM, while the program may still be saving its work.
_pk_await_warned() {
  for _pk_pid in ${_pk_supervised:+/proc/[0-9]*}; do
    _pk_is_alive "${_pk_pid##*/}" || continue
    case ${_pk_line#* } in "$$ "*) [ "$_pk_pid" = "/proc/$$" ] || _pk_warned="$_pk_warned ${_pk_pid##*/}";; esac
  done
  _pk_n=0
  for _pk_pid in $_pk_warned; do
    while [ "$_pk_n" -lt 40 ] && _pk_is_alive "$_pk_pid"; do
      sleep 0.1 2>/dev/null || { sleep 1; _pk_n=$((_pk_n + 9)); }
      _pk_n=$((_pk_n + 1))
    done
  done
}

# _pk_signal NAME [EXIT_CODE]
_pk_signal() {
  _pk_woken=1 _pk_stopped=${2:-$_pk_stopped}
  if [ -z "$_pk_child" ]; then
    [ -z "${2-}" ] || exit "$2"
  elif [ -z "$_pk_supervised" ] && [ "$1" = TERM ]; then
    _pk_warned=$(_pk_list_tree "$_pk_child")
    kill -s TERM $_pk_warned 2>/dev/null
  elif [ -z "$_pk_supervised" ]; then
    kill -s "$1" "$_pk_child" 2>/dev/null
  fi
}

_pk_exit() {
  trap '' TERM INT QUIT HUP
  cd /
  [ -z "$_pk_try" ] || (_pk_undo "$_pk_try" && rmdir "${_pk_try%/*}")
  [ -z "$_pk_failed" ] || (_pk_keep_failed)
  [ ! -e "$_pk_dir" ] || _pk_remove_tree "$_pk_dir"
} 2>/dev/null

trap '_pk_signal TERM 143' TERM
trap '_pk_signal TERM 130' INT
trap '_pk_signal TERM 131' QUIT
trap '_pk_signal HUP 129' HUP
trap '_pk_signal USR1' USR1
trap '_pk_signal USR2' USR2
trap _pk_exit EXIT
