# Undoes a publish that did not finish. An undo can itself be cut off, and then be run again.
#
#   staging/JOB-INDEX/CLAIM/latest      there until a later try of the task begins
#   staging/JOB-INDEX/CLAIM/new/PATH    a result that has not been moved into place yet
#   staging/JOB-INDEX/CLAIM/old/PATH    a file that the try replaces or removes
#   staging/JOB-INDEX/CLAIM/added       the paths that were not on the storage before
#   staging/JOB-INDEX/CLAIM/plan        the try's claim and paths. The publish is finished once this has been moved away

# _pk_into FOLDER COMMAND FILES...: copies or moves files, which are all in one folder, to the same path under FOLDER.
_pk_into() {
  _pk_to=$1/${3%/*} _pk_tool=$2
  shift 2
  [ -d "$_pk_to" ] || mkdir -p "$_pk_to" || return
  "$_pk_tool" -f "$@" "$_pk_to/"
}

# _pk_release PLAN: removes the claims of the try that wrote the plan.
_pk_release() {
  IFS= read -r _pk_name <"$1" || return 0
  _pk_name=${_pk_name##*/}
  cd "$_pk_published/claims" && _pk_batches all "$(_pk_each_line "$1" _pk_name_claims)" rm -f
}
_pk_name_claims() { case $1 in */) ;; *) printf '%s\n' "$1/$_pk_name" "$1/@same.$_pk_job/$_pk_name";; esac; }

_pk_if_there() { [ ! -f "$1" ] || printf '%s\n' "$1"; }
_pk_if_absent() { [ -e "$_pk_storage/$1" ] || printf '%s\n' "$1"; }
_pk_if_gone() { [ -e "$_pk_storage/$1" ] || _pk_if_file "$1"; }
_pk_if_replaced() { [ ! -e "$_pk_storage/$1" ] || [ "$1" -ef "$_pk_storage/$1" ] || _pk_if_file "$1"; }

_pk_undo() {
  if [ -f "$1/plan" ]; then
    cd "$_pk_storage" || return
    if [ -f "$1/added" ]; then
      _pk_added=$(_pk_each_line "$1/added" _pk_if_there) && _pk_unless_claimed "$_pk_added" rm -f || return
      _pk_batches all "$(_pk_each_line "$1/added" _pk_if_folder)" _pk_remove_if_empty
    fi
    if [ -d "$1/old" ]; then
      cd "$1/old" && _pk_saved=$(_pk_list .) || return
      _pk_unless_claimed "$(_pk_each "$_pk_saved" _pk_if_replaced)" _pk_into "$_pk_storage" mv || return
      _pk_batches by-folder "$(_pk_each "$(_pk_list .)" _pk_if_gone)" _pk_into "$_pk_storage" mv || return
    fi
    _pk_release "$1/plan" && rm -f "$1/plan" || return
  fi
  cd /
  [ ! -e "$1" ] || rm -rf "$1"
}

_pk_remove_if_empty() { rmdir "$@" 2>/dev/null || :; }

_pk_undo_all() {
  for _pk_earlier in "$1"/@*; do _pk_undo "$_pk_earlier" || return; done
  rm -rf "$1"
}
