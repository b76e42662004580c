# Neither cloud promises a task any warning at its time limit. So the launcher keeps the time, and the cloud's own
# limit is later.

_pk_limit=${POOLKEEPER_LIMIT-}
unset POOLKEEPER_LIMIT

_pk_keep_time() {
  sleep "$_pk_limit"
  true >"$_pk_dir/late"
  kill -s TERM $$
  sleep 5
  kill -s KILL $(_pk_list_tree "$_pk_child")
}

# Ends the timer with KILL, since a subshell that has only just started can miss TERM.
# STOP first keeps the timer from starting another sleep.
_pk_end_timer() {
  kill -s STOP "$_pk_timer"
  kill -s KILL $(_pk_list_tree "$_pk_timer")
  wait "$_pk_timer"
}
