# Puts a successful try's results in place of all that the task published before: wholly, or not at all.

# 1. Copy the results to the storage, and again if a leftover process has changed them meanwhile.
_pk_new=$_pk_try/new
while
  _pk_await_writers
  [ -e "$_pk_try/latest" ] || _pk_fail_as_replaced
  _pk_require_latest_run
  chmod -R u+rwX "$_pk_output" 2>/dev/null
  [ -z "$_pk_pids" ] || _pk_is_quiet
  [ -d "$_pk_new/$_pk_outputs" ] || _pk_do "write to the storage, for $_pk_outputs" mkdir -p "$_pk_new/$_pk_outputs"
  _pk_do "copy the results for $_pk_outputs" cp -RL "$_pk_output/." "$_pk_new/$_pk_outputs"
  [ -n "$_pk_pids" ] && ! _pk_is_quiet
do _pk_do "copy the results for $_pk_outputs again" rm -rf "$_pk_new"; done

# 2. Write the plan, claim each path, and look at the other tasks' claims.
cd "$_pk_new" || _pk_fail "can't enter the staging folder for $_pk_outputs"
_pk_do "list the results for $_pk_outputs" _pk_list "./$_pk_outputs"
_pk_paths=$_pk_said
_pk_files=$(_pk_each "$_pk_paths" _pk_if_file)

_pk_claim_all() {
  printf '%s\n' "$_pk_claim" "$_pk_paths" >"$_pk_try/plan" || return
  cd "$_pk_published/claims" && _pk_batches all "$_pk_files" mkdir -p && _pk_each "$_pk_files" _pk_write_claim
}
_pk_do "claim the paths in $_pk_outputs" _pk_claim_all

_pk_check_path() {
  _pk_check_claims "$1" || return
  [ -z "$_pk_mine" ] || printf '%s\n' "$1" >>"$_pk_dir/shared" || return
  [ -f "$_pk_storage/$1" ] || return 0
  # Another task's readers must not miss its file for a moment.
  [ -z "$_pk_mine" ] || [ "$(_pk_digest "$_pk_storage/$1")" != "$_pk_mine" ] || return 0
  printf '%s\n' "$1" >>"$_pk_dir/replaced"
}
_pk_each "$_pk_files" _pk_check_path || _pk_fail "can't write to $_pk_dir"

# 3. Move aside what the task published before and has not made again, and keep a copy of what it replaces.
_pk_if_dropped() {
  case $1 in */) [ -d "$_pk_new/$1" ] || printf '%s\n' "$1"; return;; esac
  _pk_supersede "$1/$_pk_name" "$1/@same.$_pk_job/$_pk_name" || return
  [ ! -f "$_pk_new/$1" ] || return 0
  _pk_claims=$_pk_published/claims/$1
  [ ! -e "$_pk_claims/$_pk_name" ] && [ ! -e "$_pk_claims/@same.$_pk_job/$_pk_name" ] || printf '%s\n' "$1"
}
_pk_drop_earlier() {
  IFS= read -r _pk_name <"$1" && cd "$_pk_storage" && _pk_dropped=$(_pk_each_line "$1" _pk_if_dropped) || return
  [ -n "$_pk_dropped" ] || return 0
  _pk_unless_claimed "$(_pk_each "$_pk_dropped" _pk_if_there)" _pk_into "$_pk_try/old" mv || return
  _pk_batches all "$(_pk_each "$_pk_dropped" _pk_if_folder)" _pk_remove_if_empty
}
for _pk_index in $_pk_owned; do
  _pk_list=$_pk_published/$_pk_job/$_pk_index
  [ ! -f "$_pk_list" ] || _pk_do "remove the earlier results of task $_pk_index" _pk_drop_earlier "$_pk_list"
done

# A hard link saves a file while leaving it in its place. Buckets have no hard links, so there the file is moved.
_pk_save() {
  cp -lP --parents "$@" "$_pk_try/old" 2>/dev/null && return
  for _pk_name; do
    [ -e "$_pk_try/old/$_pk_name" ] || _pk_into "$_pk_try/old" mv "$_pk_name" || [ ! -e "$_pk_name" ] || return
  done
}
_pk_save_all() { cd "$_pk_storage" && _pk_batches all "$(_pk_each_line "$_pk_dir/replaced" _pk_if_file)" _pk_save; }
_pk_check_place() { [ ! -d "$_pk_storage/$1" ] || _pk_fail "can't write ${1#./}: a folder has that name"; }
_pk_each "$_pk_files" _pk_check_place
_pk_added=$(_pk_each "$_pk_paths" _pk_if_absent)
[ ! -f "$_pk_dir/replaced" ] || _pk_do "keep the files that are replaced in $_pk_outputs" _pk_save_all

# 4. Move the results into place, and then the plan.
_pk_move_all() {
  printf '%s\n' "$_pk_added" >"$_pk_try/added" || return
  case $_pk_added$_pk_newline in
    */"$_pk_newline"*) cd "$_pk_storage" && _pk_batches all "$(_pk_each "$_pk_added" _pk_if_folder)" mkdir -p || return;;
  esac
  cd "$_pk_new" && _pk_batches by-folder "$_pk_files" _pk_into "$_pk_storage" mv
}
_pk_do "write to $_pk_outputs" _pk_move_all
trap '' TERM INT QUIT HUP
_pk_do "finish $_pk_outputs" mv -f "$_pk_try/plan" "$_pk_published/$_pk_job/$TASK_INDEX"

# 5. Clear up. Nothing here can fail the try any more.
_pk_list_spent() {
  [ ! -f "$_pk_dir/superseded" ] || _pk_each_line "$_pk_dir/superseded" _pk_if_file
  for _pk_index in $_pk_owned; do
    [ "$_pk_index" = "$TASK_INDEX" ] || printf '%s\n' "$_pk_published/$_pk_job/$_pk_index"
  done
  printf '%s\n' "${_pk_try%/*}" "$_pk_kept" "$_pk_dir"
}
{
  [ ! -f "$_pk_dir/shared" ] || _pk_each_line "$_pk_dir/shared" _pk_join_same
  cd "$_pk_published/claims" && _pk_batches all "$(_pk_list_spent)" rm -rf
} 2>/dev/null
_pk_try=
[ -n "$_pk_files" ] || _pk_succeed 212
_pk_succeed 0
