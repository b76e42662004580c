# A try that its pool has lost sight of can run on, or start, long after other work has taken its place.
# Such a try must publish nothing. Tries are ordered by when the operator read their inputs, in milliseconds.
#
#   published/names/NAME/READ.RUN.JOB    a try of a job with this name and these outputs has begun

_pk_read_at=${POOLKEEPER_READ_AT:-0}
_pk_names=$_pk_storage/.poolkeeper/published/names/${POOLKEEPER_NAME-}
unset POOLKEEPER_READ_AT POOLKEEPER_NAME

_pk_is_later() { [ "$1" -gt "$_pk_read_at" ]; } 2>/dev/null

_pk_require_latest_run() {
  for _pk_other in "$_pk_names"/*; do
    _pk_other=${_pk_other##*/}
    [ "${_pk_other#*.}" != "$_pk_run.$_pk_job" ] && _pk_is_later "${_pk_other%%.*}" || continue
    _pk_fail "a later run or job of this name has begun, so this try publishes nothing"
  done
}

_pk_fail_as_replaced() { _pk_fail "a later try of this task has begun, so this one publishes nothing"; }

# _pk_check_order CLAIM: fails this try if the claim belongs to a later one.
_pk_check_order() {
  _pk_rest=${1##*/}
  _pk_rest=${_pk_rest#*.*.}
  ! _pk_is_later "${_pk_rest%%-*}" || _pk_fail_as_replaced
}

# Called at the start of a try. A try that begins afterwards shows itself by removing this try's file `latest`.
_pk_require_no_later_try() {
  for _pk_other in "$_pk_staging-$TASK_INDEX"/@*; do _pk_check_order "$_pk_other"; done
  [ -f "$_pk_published/$_pk_job/$TASK_INDEX" ] || return 0
  IFS= read -r _pk_other <"$_pk_published/$_pk_job/$TASK_INDEX"
  _pk_check_order "$_pk_other"
}
