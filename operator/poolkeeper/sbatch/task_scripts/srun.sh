#!/bin/sh
# Stands in for srun in an sbatch script. It runs one copy of the command, and fails the task if more was asked for.

refuse() {
  printf 'srun: %s\n' "$1" | tee "$POOLKEEPER_SBATCH_OWN/refused" >&2
  exit 1
}

copies=$SLURM_NTASKS
while [ $# -gt 0 ]; do
  option=$1
  case $option in
    --) shift; break;;
    -[nNcGtJp] | --ntasks | --nodes | --cpus-per-task | --gpus | --gres | --mem | --mem-per-cpu | --time | --job-name)
      [ $# -ge 2 ] || refuse "$option needs a value"
      value=$2
      shift
      ;;
    --*) value=${option#*=};;
    -*) value=${option#??};;
    *) break;;
  esac
  shift
  case ${option%%=*} in
    -n* | --ntasks | --ntasks-per-node) copies=$value;;
    -N* | --nodes) [ "$value" = 1 ] || refuse "$option: a task has one node";;
    --export) [ "$value" = ALL ] || refuse "$option is not supported";;
    -[cGtJp]* | -[kKQuv] | --cpus-per-task | --cpu[-_]bind | --distribution | --exact | --exclusive | --gpu-bind) ;;
    --gpus | --gpus-per-task | --gres | --hint | --job-name | --kill-on-bad-exit | --mem | --mem-per-cpu | --mpi) ;;
    --overlap | --partition | --quiet | --time | --unbuffered | --verbose | --wait) ;;
    *) refuse "$option is not supported";;
  esac
done
[ "$copies" = 1 ] || refuse "it would start $copies copies of the command, and poolkeeper starts one; add --ntasks=1"
[ $# -gt 0 ] || refuse "there is no command"
exec "$@"
