# Runs the command, and samples the resident memory of it and its descendants. A cgroup's figure would count the cache.

_pk_add_memory() {
  while read -r _pk_key _pk_kib _pk_rest; do
    case $_pk_key in
      VmRSS:) _pk_now=$((_pk_now + _pk_kib));;
      VmHWM:) [ "$_pk_kib" -le "$_pk_most" ] || _pk_most=$_pk_kib;;
    esac
  done <"/proc/$1/status"
  for _pk_pid in $(cat /proc/"$1"/task/*/children); do _pk_add_memory "$_pk_pid"; done
}

_pk_sample() {
  _pk_peak=0 _pk_n=0
  while sleep $((_pk_n < 60 ? 1 : 5)) && [ -d "/proc/$_pk_child" ]; do
    _pk_now=0 _pk_most=0 _pk_n=$((_pk_n + 1))
    _pk_add_memory "$_pk_child"
    [ "$_pk_now" -le "$_pk_most" ] || _pk_most=$_pk_now
    [ "$_pk_most" -le "$_pk_peak" ] || { _pk_peak=$_pk_most; echo "$_pk_peak KiB" >>"$_pk_dir/peak"; }
  done
}

_pk_start() {
  trap - INT QUIT
  if [ -n "$_pk_outputs" ]; then
    ulimit -S -m "$_pk_mark" 2>/dev/null
    [ -n "$_pk_own_output" ] || export TASK_OUTPUT="$_pk_output"
  fi
  exec "$@"
}

[ -z "$_pk_outputs" ] || _pk_choose_mark
# A shell gives a command in the background no input, unless told otherwise.
{ (_pk_start "$@") <&9 9<&- & } 9<&0
_pk_child=$! _pk_command=$! _pk_code=127 _pk_failed=${_pk_outputs:+within-limit}
if [ -z "$_pk_supervised" ]; then
  echo unknown >"$_pk_dir/peak"
  _pk_sample >/dev/null 2>&1 &
  _pk_sampler=$!
fi
if [ -n "$_pk_limit" ]; then
  _pk_keep_time >/dev/null 2>&1 &
  _pk_timer=$!
fi
# A signal ends the wait early.
while
  _pk_woken=
  wait "$_pk_child" 2>/dev/null
  _pk_got=$?
  [ "$_pk_got" = 127 ] || _pk_code=$_pk_got
  [ -n "$_pk_woken" ]
do :; done
[ -z "$_pk_stopped" ] || _pk_await_warned
_pk_child=
if [ -n "$_pk_limit" ]; then
  _pk_end_timer
  [ ! -e "$_pk_dir/late" ] || _pk_code=210
fi 2>/dev/null
if [ -z "$_pk_supervised" ]; then
  kill -s KILL "$_pk_sampler"
  wait "$_pk_sampler"
  while read -r _pk_line; do _pk_peak=$_pk_line; done <"$_pk_dir/peak"
fi 2>/dev/null
[ -n "$_pk_supervised" ] || echo "poolkeeper: peak memory ${_pk_peak-unknown}" >&2
