# Neither cloud promises a task any warning at its time limit. So the launcher keeps the time, and the cloud's own
# limit is later.

_pk_limit=${POOLKEEPER_LIMIT-}
unset POOLKEEPER_LIMIT

_pk_keep_time() {
  trap 'kill $!; exit' TERM
  sleep "$_pk_limit" &
  wait $!
  true >"$_pk_dir/late"
  kill -s TERM $$
  sleep 5 &
  wait $!
  kill -s KILL $(_pk_list_tree "$_pk_child")
}
