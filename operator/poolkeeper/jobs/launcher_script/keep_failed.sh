# Keeps what a failed try wrote, in place of what the task's earlier tries did. The smallest files go first, since
# logs are small. The files of a try that conflicted with another task are all kept.

_pk_if_plain() { [ -L "$1" ] || [ ! -f "$1" ] || printf '%s\n' "$1"; }

_pk_choose_kept() {
  _pk_bytes=0 _pk_n=0
  while IFS= read -r _pk_line; do
    _pk_bytes=$((_pk_bytes + ${_pk_line%% *})) _pk_n=$((_pk_n + 1))
    if [ "$_pk_bytes" -le $((64 << 20)) ] && [ "$_pk_n" -le 1000 ]; then
      printf '%s\n' "${_pk_line#* }"
    elif [ "$_pk_n" -le 2000 ]; then
      printf '%s\n' "$_pk_line" >>"$_pk_dir/poolkeeper-left-out.txt"
    fi
  done
}

_pk_keep_failed() {
  # Unless the job has a time limit, a try that is told to stop was preempted or cancelled, and has not failed.
  [ -z "$_pk_stopped" ] || [ -n "$_pk_timed" ] || return
  [ ! -d "$_pk_kept" ] || rm -rf "$_pk_kept"
  chmod -R u+rwX "$_pk_output"
  cd "$_pk_output" || return
  if [ "$_pk_failed" = whole ]; then
    mkdir -p "$_pk_kept" && cp -RL . "$_pk_kept"
    return
  fi
  _pk_skips_links=1
  _pk_names=$(_pk_each "$(_pk_list .)" _pk_if_plain)
  [ -n "$_pk_names" ] || return
  _pk_names=$(_pk_batches all "$_pk_names" stat -c '%s %n' | sort -n | _pk_choose_kept | sort)
  _pk_batches by-folder "$_pk_names" _pk_into "$_pk_kept" cp
  cd "$_pk_dir" && [ -f poolkeeper-left-out.txt ] && _pk_into "$_pk_kept" cp ./poolkeeper-left-out.txt
}
