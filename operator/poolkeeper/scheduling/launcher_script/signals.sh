# A signal goes on to the command. Before and after it, one that asks us to stop does so.
# Most shells make a command in the background ignore INT and QUIT for good, so those two go on as TERM.

# _pk_signal NAME [EXIT_CODE]
_pk_signal() {
  _pk_woken=1 _pk_stopped=${2:-$_pk_stopped}
  if [ -z "$_pk_child" ]; then
    [ -z "${2-}" ] || exit "$2"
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
