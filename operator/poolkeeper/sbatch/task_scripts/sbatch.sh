#!/bin/sh
# Stands in for sbatch in a task, and fails the task. Otherwise the script would go on as if it had submitted a job.
echo "a task can't submit jobs to Slurm; submit that script yourself, with --after" | tee "$POOLKEEPER_SBATCH_OWN/refused" >&2
exit 1
