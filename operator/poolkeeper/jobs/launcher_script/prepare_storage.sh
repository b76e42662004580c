# Writes to the storage before the command runs, so that a task doesn't run for hours only to find that it can't.

if [ -n "${POOLKEEPER_OUTPUTS-}${POOLKEEPER_CHECKPOINTS-}" ]; then
  [ -d "$_pk_storage" ] || _pk_fail "the storage is not mounted at $_pk_storage"
fi

# A task that starts afresh gets a new folder, since a mount may go on showing the files of one that was emptied.
if [ -n "${POOLKEEPER_CHECKPOINTS-}" ]; then
  _pk_first=$_pk_storage/.poolkeeper/checkpoints/$POOLKEEPER_CHECKPOINTS-$TASK_INDEX
  _pk_checkpoint=$_pk_first
  for _pk_fresh in ${POOLKEEPER_FRESH-}; do
    ! _pk_among "$TASK_INDEX" "${_pk_fresh#*:}" || _pk_checkpoint=$_pk_first.fresh/${_pk_fresh%:*}
  done
  [ -d "$_pk_checkpoint" ] || [ "$_pk_checkpoint" = "$_pk_first" ] || _pk_remove_tree "$_pk_first" "$_pk_first.fresh"
  _pk_do "write to the storage, for the checkpoint" mkdir -p "$_pk_checkpoint"
  export TASK_CHECKPOINT="$_pk_checkpoint"
fi

if [ -n "${POOLKEEPER_OUTPUTS-}" ]; then
  # Replace the placeholders in one pass, so that an item which itself holds a placeholder stays as it is.
  _pk_rest=$POOLKEEPER_OUTPUTS
  while [ -n "$_pk_rest" ]; do
    case $_pk_rest in
      "{item}"*) _pk_outputs=$_pk_outputs$TASK_ITEM _pk_rest=${_pk_rest#??????};;
      "{index}"*) _pk_outputs=$_pk_outputs$TASK_INDEX _pk_rest=${_pk_rest#???????};;
      *) _pk_outputs=$_pk_outputs${_pk_rest%"${_pk_rest#?}"} _pk_rest=${_pk_rest#?};;
    esac
  done
  _pk_run=${POOLKEEPER_RUN:-0}
  _pk_redone=${POOLKEEPER_REDONE-}
  _pk_timed=${POOLKEEPER_TIMED-}
  _pk_job=$POOLKEEPER_STAGE
  _pk_claim=@$TASK_INDEX.$_pk_run.$_pk_read_at-${_pk_dir##*.}.$_pk_job
  _pk_staging=$_pk_storage/.poolkeeper/staging/$_pk_job
  _pk_published=$_pk_storage/.poolkeeper/published
  _pk_kept=$_pk_storage/${POOLKEEPER_FAILED:-.poolkeeper/failed/$_pk_job}/$TASK_INDEX
  _pk_output=$_pk_dir/output
  if [ -n "${POOLKEEPER_OWN_OUTPUT-}" ]; then
    case $TASK_OUTPUT in /*) _pk_output=$TASK_OUTPUT;; *) _pk_output=$PWD/$TASK_OUTPUT;; esac
  fi

  _pk_require_latest_run
  _pk_require_no_later_try

  # Task 0 also clears up after the tasks whose rows a reload has removed.
  _pk_owned=$TASK_INDEX
  if [ "$TASK_INDEX" = 0 ] && [ -n "${POOLKEEPER_LAST_REMOVED-}" ]; then
    _pk_owned=0$_pk_newline$(seq "$TASK_COUNT" "$POOLKEEPER_LAST_REMOVED")
  fi
  for _pk_index in $_pk_owned; do
    _pk_stage=$_pk_staging-$_pk_index
    [ ! -d "$_pk_stage" ] || _pk_do "undo what an earlier try had half published" _pk_undo_all "$_pk_stage"
  done

  command -v grep >/dev/null || _pk_fail "a job with outputs needs grep in its image"
  _pk_try=$_pk_staging-$TASK_INDEX/$_pk_claim
  _pk_do "write to the storage, for $_pk_outputs" \
    mkdir -p "$_pk_try/new/$_pk_outputs" "$_pk_try/old" "$_pk_published/$_pk_job" "$_pk_published/claims" \
    "$_pk_names/$_pk_read_at.$_pk_run.$_pk_job" "$_pk_output"
  # The task's next try removes this file, when it undoes the earlier tries.
  true >"$_pk_try/latest" || _pk_fail "can't write to the storage, for $_pk_outputs"
fi
_pk_own_output=${POOLKEEPER_OWN_OUTPUT-}
unset POOLKEEPER_STAGE POOLKEEPER_OUTPUTS POOLKEEPER_OWN_OUTPUT POOLKEEPER_CHECKPOINTS
unset POOLKEEPER_RUN POOLKEEPER_REDONE POOLKEEPER_FRESH POOLKEEPER_FAILED POOLKEEPER_LAST_REMOVED POOLKEEPER_TIMED
unset POOLKEEPER_SCRATCH POOLKEEPER_SUPERVISED
