# Waits for the processes that a command has left behind, as long as they write its results.

_pk_read_clock() {
  IFS=' .' read -r _pk_seconds _pk_hundredths _pk_rest </proc/uptime
  _pk_clock=$((_pk_seconds * 100 + 1$_pk_hundredths - 100))
}

# The try's processes are known by a huge limit on resident memory, which Linux ignores. Unlike a parent, a session or
# a variable, every descendant keeps it. TASK_OUTPUT serves where that limit can't be set.
_pk_choose_mark() {
  _pk_read_clock
  _pk_began=$_pk_clock
  _pk_mark=$(((1 << 52) + (_pk_clock % 100000000 << 22) + $$))
}

# To look through all processes takes longer than a very short command. In under a second, process ids don't wrap
# around, so it is enough to look at the few ids that were given out since the command's own.
_pk_list_suspects() {
  _pk_suspects= _pk_pid=$_pk_command
  _pk_read_clock
  while [ $((_pk_clock - _pk_began)) -lt 100 ] && IFS=' ' read -r _pk_n _pk_n _pk_n _pk_n _pk_last </proc/loadavg; do
    [ "$_pk_last" != "$_pk_pid" ] || return 0
    [ "$_pk_last" -gt "$_pk_pid" ] && [ "$_pk_last" -lt $((_pk_command + 200)) ] || break
    while [ "$_pk_pid" != "$_pk_last" ]; do
      _pk_pid=$((_pk_pid + 1))
      [ ! -d "/proc/$_pk_pid" ] || _pk_suspects="$_pk_suspects /proc/$_pk_pid/limits /proc/$_pk_pid/environ"
    done
  done
  _pk_suspects='/proc/[0-9]*/limits /proc/[0-9]*/environ'
}

_pk_find_leftovers() {
  _pk_pids=
  _pk_list_suspects
  [ -n "$_pk_suspects" ] || return
  IFS=" $_pk_newline"
  for _pk_found in $(grep -lsF -e " $((_pk_mark * 1024)) " -e "TASK_OUTPUT=$_pk_dir/output" $_pk_suspects); do
    read -r _pk_line <"${_pk_found%/*}/stat" || continue
    case ${_pk_line##*) } in Z*) ;; *) _pk_pids=$_pk_pids$_pk_newline${_pk_found%/*};; esac
  done 2>/dev/null
  [ -n "$_pk_pids" ]
}

_pk_is_other_file() { [ ! "$1" -ef "$_pk_fd" ]; }

# Prints what a leftover process is doing to the results. A busy process counts too if it works in the results' folder
# or has that folder in its arguments, since it may not have opened its file yet.
_pk_find_writer() {
  cd "$_pk_output" || return
  _pk_names=$(_pk_list .)
  for _pk_pid in $_pk_pids; do
    read -r _pk_line <"$_pk_pid/stat" && read -r _pk_program <"$_pk_pid/comm" || continue
    for _pk_fd in "$_pk_pid"/fd/*; do
      [ -f "$_pk_fd" ] && grep -qs '^flags:.*[12]$' "$_pk_pid/fdinfo/${_pk_fd##*/}" || continue
      _pk_each "$_pk_names" _pk_is_other_file && continue
      printf '%s\n' "$_pk_program is still writing ${_pk_path#./}"
      return
    done
    case ${_pk_line##*) } in [RD]*) ;; *) continue;; esac
    if [ "$_pk_pid/cwd" -ef . ] || grep -qsF -e "$_pk_output" "$_pk_pid/cmdline"; then
      printf '%s\n' "$_pk_program is still at work in TASK_OUTPUT"
      return
    fi
  done
} 2>/dev/null

# False if anything has been written since the last call, or is being written.
_pk_is_quiet() {
  _pk_writer=$(_pk_find_writer)
  _pk_before=${_pk_listing-}
  _pk_listing=$(ls -lARL --full-time "$_pk_output" 2>&1)
  [ -z "$_pk_writer" ] && [ "$_pk_listing" = "$_pk_before" ]
}

# Returns once no process is left, or the results have been quiet for 3 s. The wait ends at the job's time limit, or
# after 10 minutes if the job has none.
_pk_await_writers() {
  _pk_find_leftovers || return 0
  _pk_read_clock
  _pk_waits_since=${_pk_waits_since:-$_pk_clock} _pk_quiet_since=$_pk_clock
  while _pk_find_leftovers; do
    _pk_is_quiet || _pk_quiet_since=$_pk_clock
    if [ $((_pk_clock - _pk_quiet_since)) -ge 300 ]; then
      echo "poolkeeper: the command has left a process running; whatever that writes from now on is not published" >&2
      return 0
    fi
    _pk_why="the command has ended, but ${_pk_writer:-a process that it started still changes TASK_OUTPUT}"
    if [ -z "${_pk_has_told-}" ] && [ $((_pk_quiet_since - _pk_waits_since)) -ge 50 ]; then
      _pk_has_told=1
      printf 'poolkeeper: %s; waiting for that\n' "$_pk_why" >&2
    fi
    if [ -z "$_pk_timed" ] && [ $((_pk_clock - _pk_waits_since)) -gt 60000 ]; then
      _pk_fail "$_pk_why after 10 minutes; have the command wait for it, or end it"
    fi
    sleep 0.2 2>/dev/null || sleep 1
    _pk_read_clock
  done
}
