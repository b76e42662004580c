#!/bin/bash
#SBATCH --job-name=count
#SBATCH --array=1-4%2
#SBATCH --mem=500M
#SBATCH --time=00:10:00
#SBATCH --output=logs/%x_%a.out
#SBATCH --mail-type=END
set -euo pipefail

sample=$(sed -n "${SLURM_ARRAY_TASK_ID}p" samples.txt)
echo "counting the letters of $sample"
echo "${#sample}" >"$sample.count"
