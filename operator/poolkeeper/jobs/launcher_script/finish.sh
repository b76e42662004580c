# Ends the try here, unless it has results to publish.

_pk_succeed() {
  _pk_failed=
  [ -z "$_pk_checkpoint" ] || _pk_remove_tree "$_pk_first" "$_pk_first.fresh"
  exit "$1"
}

case ${_pk_outputs:+with-outputs}$_pk_code in
  211 | with-outputs211) _pk_fail "the command exited with 211, which the launcher reserves";;
  with-outputs212 | with-outputs214) _pk_fail "the command exited with $_pk_code, which a job with outputs reserves";;
esac
# The mount may have gone meanwhile.
[ "$_pk_code" != 0 ] || _pk_prove_storage
[ "$_pk_code" = 0 ] && [ -n "$_pk_outputs$_pk_checkpoint" ] || exit "$_pk_code"
# A command that was told to stop has not finished, even if it then exits with 0.
[ -z "$_pk_stopped" ] || exit "$_pk_stopped"
[ -n "$_pk_outputs" ] || _pk_succeed 0
