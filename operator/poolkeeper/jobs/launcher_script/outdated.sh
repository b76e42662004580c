# A try that its pool has lost sight of can run on, or start, long after other work has taken its place.
# Such a try must publish nothing. Times are in milliseconds.
#
#   published/names/NAME/CREATED    a job of this name and with these outputs, created then, has begun a try

_pk_read_at=${POOLKEEPER_READ_AT-}
_pk_name_path=${POOLKEEPER_NAME-}
unset POOLKEEPER_READ_AT POOLKEEPER_NAME

# _pk_is_later TIME: whether that is after the operator read this try's inputs.
_pk_is_later() { [ -n "$_pk_read_at" ] && [ "$1" -gt "$_pk_read_at" ]; } 2>/dev/null

# _pk_fail_after_later_run CLAIM
_pk_fail_after_later_run() {
  _pk_rest=${1##*/}
  _pk_rest=${_pk_rest#*.}
  ! _pk_is_later "${_pk_rest%%.*}" || _pk_fail "a later run of the job has this task, so this try publishes nothing"
}

# For the start of a try. A later run's try that begins afterwards removes this one's file `latest`.
_pk_require_present_run() {
  for _pk_other in "$_pk_staging-$TASK_INDEX"/@*; do _pk_fail_after_later_run "$_pk_other"; done
  [ -f "$_pk_published/$_pk_job/$TASK_INDEX" ] || return 0
  IFS= read -r _pk_other <"$_pk_published/$_pk_job/$TASK_INDEX"
  _pk_fail_after_later_run "$_pk_other"
}

_pk_require_latest_try() {
  [ -e "$_pk_try/latest" ] || _pk_fail "a later try of this task has begun, so this one publishes nothing"
  for _pk_other in "$_pk_published/names/${_pk_name_path%/*}"/*; do
    ! _pk_is_later "${_pk_other##*/}" || _pk_fail "a later job of this name has begun, so this one publishes nothing"
  done
}
