# Gives a task Slurm's variables. For an sbatch script, it then goes to the script's folder and keeps its output.
# Its settings are the variables POOLKEEPER_SBATCH_*. Every name of its own starts with _sb_.

_sb_files=$PWD
_sb_own=$PWD/.sbatch

_sb_fail() {
  printf 'poolkeeper: %s\n' "$1" >&2
  exit 1
}

# The submitter's variables were quoted for this by the client.
[ -z "${POOLKEEPER_SBATCH_ENV-}" ] || eval "export $POOLKEEPER_SBATCH_ENV"
_sb_functions=${POOLKEEPER_SBATCH_FUNCTIONS-}
unset POOLKEEPER_SBATCH_ENV POOLKEEPER_SBATCH_FUNCTIONS

# Sizes come from the try's own request, since `set` and `rerun` can change that.
_sb_cores=${TASK_CPU%.*}
[ "$_sb_cores" -ge 1 ] || _sb_cores=1
_sb_cores_each=$((_sb_cores / SLURM_NTASKS))
[ "$_sb_cores_each" -ge 1 ] || _sb_cores_each=1
_sb_node=$(uname -n)
_sb_node=${_sb_node%%.*}
export SLURM_JOB_ID=$((POOLKEEPER_SBATCH_ID + TASK_INDEX))
export SLURM_JOBID="$SLURM_JOB_ID" SLURM_NPROCS="$SLURM_NTASKS" SLURM_TASKS_PER_NODE="$SLURM_NTASKS"
export SLURM_CPUS_PER_TASK="$_sb_cores_each" SLURM_CPUS_ON_NODE="$_sb_cores" SLURM_JOB_CPUS_PER_NODE="$_sb_cores"
export SLURM_JOB_NUM_NODES=1 SLURM_NNODES=1 SLURM_NODEID=0 SLURM_PROCID=0 SLURM_LOCALID=0
export SLURM_JOB_NODELIST="$_sb_node" SLURM_NODELIST="$_sb_node" SLURMD_NODENAME="$_sb_node"
[ -z "${SLURM_ARRAY_JOB_ID-}" ] || export SLURM_ARRAY_TASK_ID="$TASK_ITEM"
[ "$TASK_ATTEMPT" = 1 ] || export SLURM_RESTART_COUNT=$((TASK_ATTEMPT - 1))
if [ -n "${TASK_MEMORY-}" ]; then
  export SLURM_MEM_PER_NODE=$((TASK_MEMORY / 1048576)) SLURM_MEM_PER_CPU=$((TASK_MEMORY / 1048576 / _sb_cores))
fi

case ${POOLKEEPER_SBATCH_START_IN-} in
  host)
    _sb_folder=$POOLKEEPER_SBATCH_FOLDER
    umask "$POOLKEEPER_SBATCH_UMASK"
    ;;
  storage) _sb_folder=$TASK_STORAGE/$POOLKEEPER_SBATCH_FOLDER;;
  outputs)
    _sb_folder=$TASK_OUTPUT
    cp -R ./. "$_sb_folder" && rm -r "$_sb_folder/.sbatch" || _sb_fail "can't copy the job's files"
    ;;
  *) _sb_folder=.;;
esac
cd "$_sb_folder" || _sb_fail "can't start in the folder $_sb_folder"
export SLURM_SUBMIT_DIR="${SLURM_SUBMIT_DIR:-$PWD}"
[ -e "$_sb_own/script" ] || exec "$@"

# _sb_name FORMAT LETTER...: prints the name of an output file, with the values for Slurm's symbols filled in.
_sb_name() {
  _sb_format=$1
  shift
  for _sb_letter; do
    shift
    case $_sb_letter in
      a) set -- "$@" "$SLURM_ARRAY_TASK_ID";;
      b) set -- "$@" $((SLURM_ARRAY_TASK_ID % 10));;
      r) set -- "$@" $((TASK_ATTEMPT - 1));;
      N) set -- "$@" "$_sb_node";;
      *) set -- "$@" "$SLURM_JOB_ID";;
    esac
  done
  case $_sb_format in /*) ;; *) _sb_format=./$_sb_format;; esac
  printf "$_sb_format" "$@"
}

# _sb_open FILE
_sb_open() {
  [ -d "${1%/*}/" ] || mkdir -p "${1%/*}" || [ -d "${1%/*}" ] || _sb_fail "can't make the folder for $1"
  true >>"$1" || _sb_fail "can't write $1"
  [ -n "${POOLKEEPER_SBATCH_APPENDS-}" ] || true >"$1"
  printf 'poolkeeper: output goes to %s\n' "$1" >&2
}

# _sb_show FILE: prints the file's end, for `poolkeeper logs` and for the job's status.
_sb_show() {
  [ ! -f "$1" ] || tail -c 65536 "$1"
}

exec 3>&1 4>&2
_sb_out= _sb_err=
if [ -n "${POOLKEEPER_SBATCH_OUT-}" ]; then
  _sb_out=$(_sb_name "$POOLKEEPER_SBATCH_OUT" ${POOLKEEPER_SBATCH_OUT_LETTERS-})
  _sb_open "$_sb_out"
  exec 3>>"$_sb_out" 4>&3
fi
if [ -n "${POOLKEEPER_SBATCH_ERR-}" ]; then
  _sb_err=$(_sb_name "$POOLKEEPER_SBATCH_ERR" ${POOLKEEPER_SBATCH_ERR_LETTERS-})
  _sb_open "$_sb_err"
  exec 4>>"$_sb_err"
fi

# The stand-ins for Slurm's commands are also functions of bash, since a login shell sets PATH anew.
export PATH="$_sb_own/bin:$PATH" POOLKEEPER_SBATCH_OWN="$_sb_own"
read -r _sb_interpreter <"$_sb_own/script"
set -f
set -- ${_sb_interpreter#??} "$_sb_own/script" "$@"
set +f
for _sb_command in "$_sb_own"/bin/*; do
  _sb_command=${_sb_command##*/}
  set -- "BASH_FUNC_$_sb_command%%=() { \"\$POOLKEEPER_SBATCH_OWN/bin/$_sb_command\" \"\$@\"; }" "$@"
done
eval "set -- $_sb_functions \"\$@\""

# The script gets TERM by itself. This shell waits for it, so that the output is kept.
_sb_stopped=
trap _sb_stopped=1 TERM
env "$@" >&3 2>&4 3>&- 4>&-
_sb_code=$?
exec 3>&- 4>&-
_sb_show "$_sb_out"
_sb_show "$_sb_err" >&2
[ -z "$_sb_stopped" ] || exit 143
# Few scripts stop at an error, and a step that never ran must not pass for a success.
[ ! -e "$_sb_own/refused" ] || _sb_fail "$(cat "$_sb_own/refused")"

# The job's own files are not results, unless the script has changed them.
if [ "${POOLKEEPER_SBATCH_START_IN-}" = outputs ] && cd "$_sb_files"; then
  find . -path ./.sbatch -prune -o -type f -exec sh -c 'cmp -s "$1" "$0/$1" && rm "$0/$1"' "$_sb_folder" {} ';'
fi
exit "$_sb_code"
