# Which tasks have published each path. A bucket has no locks, so a try first writes a claim on the path, and then lists
# the claims: of two tries at the same moment, at least one sees the other. A try that replaces another job's file
# removes that job's claims, and a task removes only the files that it still has a claim on.
#
#   published/claims/PATH/@INDEX.RUN.TRY.JOB              a claim
#   published/claims/PATH/@same.JOB/@INDEX.RUN.TRY.JOB    one of many with the same bytes, which need not be listed
#   published/claims/PATH/@removing.INDEX                 that task is about to remove the file
#   published/JOB/INDEX                                   the name of the task's claims, and its paths
#
# TRY is when its inputs were read, a dash, and a random word.
# Paths start with ./, and are relative to the storage.

# _pk_is_rival CLAIM: whether another task of this job holds the claim. Sets _pk_rival to that task's index.
# The earlier claims of a task that this run redoes don't count.
_pk_is_rival() {
  case $1 in *".$_pk_job") [ -e "$1" ] || return;; *) return 1;; esac
  _pk_rest=${1##*/@}
  _pk_rival=${_pk_rest%%.*}
  [ "$_pk_rival" != "$TASK_INDEX" ] || return
  case $_pk_rest in *".$_pk_run."*) return 0;; esac
  [ "$_pk_rival" -lt "$TASK_COUNT" ] && ! _pk_among "$_pk_rival" "$_pk_redone"
}

_pk_has_rival() {
  for _pk_other in "$_pk_published/claims/$1"/@[0-9]* "$_pk_published/claims/$1/@same.$_pk_job"/@*; do
    ! _pk_is_rival "$_pk_other" || return 0
  done
  return 1
}

_pk_write_claim() { true >"$_pk_published/claims/$1/$_pk_claim"; }

_pk_digest() { sha256sum <"$1"; } 2>/dev/null

_pk_conflict() {
  _pk_failed=whole
  _pk_fail "tasks $_pk_rival and $TASK_INDEX both write ${1#./}, with different bytes" 214
}

# _pk_supersede CLAIMS...: lists claims that are to be removed once the publish is finished.
_pk_supersede() { printf '%s\n' "$@" >>"$_pk_dir/superseded"; }

# _pk_check_claims PATH: fails the try if another task has other bytes there.
# Sets _pk_mine to the digest of this try's file, if another task shares the path.
_pk_check_claims() {
  _pk_claims=$_pk_published/claims/$1 _pk_mine= _pk_is_shared=
  for _pk_other in "$_pk_claims"/@*; do
    case ${_pk_other##*/} in
      @removing.*)
        # Wait at most a minute, since a task that was killed leaves its mark behind.
        _pk_n=0
        while [ -e "$_pk_other" ] && [ "$_pk_n" -lt 60 ]; do sleep 1; _pk_n=$((_pk_n + 1)); done;;
      "@same.$_pk_job") _pk_is_shared=1;;
      "$_pk_claim") ;;
      "@$TASK_INDEX."*".$_pk_job") _pk_supersede "$1/${_pk_other##*/}" || return;;
      *".$_pk_job")
        _pk_is_shared=1
        _pk_is_rival "$_pk_other" || continue
        _pk_name=${_pk_other##*/}
        _pk_mine=${_pk_mine:-$(_pk_digest "$_pk_try/new/$1")}
        _pk_theirs=$(_pk_digest "$_pk_staging-$_pk_rival/$_pk_name/new/$1" || _pk_digest "$_pk_storage/$1")
        # A file that is gone is in nobody's way, and a try that has given up has removed its claim.
        [ -n "$_pk_theirs" ] && [ "$_pk_theirs" != "$_pk_mine" ] || continue
        [ ! -e "$_pk_other" ] && [ ! -e "$_pk_claims/@same.$_pk_job/$_pk_name" ] || _pk_conflict "$1";;
      *) _pk_supersede "$1/${_pk_other##*/}" || return;;
    esac
  done
  # A claim may have moved into the @same folder since the claims were listed.
  [ -n "$_pk_is_shared" ] && [ -d "$_pk_claims/@same.$_pk_job" ] || return 0
  _pk_mine=${_pk_mine:-$(_pk_digest "$_pk_try/new/$1")}
  [ "$(_pk_digest "$_pk_storage/$1")" != "$_pk_mine" ] || return 0
  for _pk_other in "$_pk_claims/@same.$_pk_job"/@*; do ! _pk_is_rival "$_pk_other" || _pk_conflict "$1"; done
}

_pk_join_same() {
  _pk_claims=$_pk_published/claims/$1
  mkdir -p "$_pk_claims/@same.$_pk_job" && mv "$_pk_claims/$_pk_claim" "$_pk_claims/@same.$_pk_job/"
}

_pk_name_mark() { printf '%s\n' "$1/@removing.$TASK_INDEX"; }

_pk_mark_if_unclaimed() {
  [ ! -d "$_pk_published/claims/$1" ] || true >"$_pk_published/claims/$1/@removing.$TASK_INDEX" || return
  _pk_has_rival "$1" || printf '%s\n' "$1"
}

# _pk_unless_claimed PATHS COMMAND...: runs the command on the paths that no other task has a claim on. A task that
# comes meanwhile sees the @removing mark, and waits.
_pk_unless_claimed() { [ -z "$1" ] || (_pk_remove_unclaimed "$@"); }
_pk_remove_unclaimed() {
  _pk_wanted=$1
  shift
  _pk_free=$(_pk_each "$_pk_wanted" _pk_mark_if_unclaimed) && _pk_batches by-folder "$_pk_free" "$@"
  _pk_got=$?
  cd "$_pk_published/claims" && _pk_batches all "$(_pk_each "$_pk_wanted" _pk_name_mark)" rm -f
  return "$_pk_got"
}
