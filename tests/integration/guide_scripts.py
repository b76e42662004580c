"""Scripts in the shapes that universities' Slurm guides show, each with the files that it must leave."""

from typing import NamedTuple


class Example(NamedTuple):
    text: str
    # By a glob pattern that matches one file.
    files: dict[str, str]
    flags: str = ""


EXAMPLES = {
    "serial with mail": Example(
        """#!/bin/bash
#SBATCH --job-name=serial_job_test    # Job name
#SBATCH --mail-type=END,FAIL          # Mail events (NONE, BEGIN, END, FAIL, ALL)
#SBATCH --mail-user=someone@example.org
#SBATCH --ntasks=1                    # Run on a single CPU, it's enough
#SBATCH --mem=1gb
#SBATCH --time=00:05:00               # Time limit hrs:min:sec
#SBATCH --output=serial_test_%j.log
echo "$SLURM_JOB_NAME $SLURM_MEM_PER_NODE"
echo warning >&2
""",
        {"serial_test_[0-9]*.log": "serial_job_test 1024\nwarning\n"},
    ),
    "short options": Example(
        """#!/bin/sh
#SBATCH -J short
#SBATCH -N 1
#SBATCH -n 1
#SBATCH -c 2
#SBATCH -t 0-00:10
#SBATCH -p normal
#SBATCH -A lab-123
#SBATCH -o %x.o
#SBATCH -e %x.e
echo $SLURM_CPUS_PER_TASK
echo oops >&2
""",
        {"short.o": "2\n", "short.e": "oops\n"},
    ),
    "no directives": Example("#!/bin/bash\necho $SLURM_JOB_NAME\n", {"slurm-[0-9]*.out": "job.sh\n"}),
    "array over lines": Example(
        """#!/bin/bash
#SBATCH --array=1-3
#SBATCH --output=logs/%A_%a.out
sed -n "${SLURM_ARRAY_TASK_ID}p" samples.txt
""",
        {"logs/*_1.out": "liver\n", "logs/*_3.out": "skin\n"},
    ),
    "array with bash arrays": Example(
        """#!/usr/bin/env bash
#SBATCH --array=0-2%1
set -euo pipefail
mapfile -t SAMPLES < samples.txt
echo "${SAMPLES[$SLURM_ARRAY_TASK_ID]}" > "${SLURM_ARRAY_TASK_ID}.txt"
""",
        {"0.txt": "liver\n", "2.txt": "skin\n", "slurm-*_1.out": ""},
    ),
    "array in steps": Example(
        """#!/bin/bash
#SBATCH --array=10-30:10
#SBATCH -o run-%3a.txt
echo $SLURM_ARRAY_TASK_MIN $SLURM_ARRAY_TASK_MAX $SLURM_ARRAY_TASK_STEP $SLURM_ARRAY_TASK_COUNT \\
  $((SLURM_JOB_ID - SLURM_ARRAY_JOB_ID))
""",
        {"run-010.txt": "10 30 10 3 0\n", "run-030.txt": "10 30 10 3 2\n"},
    ),
    "array with one log": Example(
        "#!/bin/bash\n#SBATCH -a 4,9\n#SBATCH -o all.log\necho $SLURM_ARRAY_TASK_ID\n",
        {"all.log.4": "4\n", "all.log.9": "9\n"},
    ),
    "openmp": Example(
        """#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=500M
#SBATCH --hint=nomultithread
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
srun --cpu-bind=cores sh -c 'echo $OMP_NUM_THREADS $SLURM_MEM_PER_CPU' > threads
""",
        {"threads": "4 500\n"},
    ),
    "cores as tasks": Example(
        "#!/bin/bash\n#SBATCH -N1\n#SBATCH -n4\necho $SLURM_NTASKS $SLURM_CPUS_ON_NODE $TASK_CPU > cores\n",
        {"cores": "4 4 4\n"},
    ),
    "packed steps": Example(
        """#!/bin/bash
#SBATCH --ntasks=2
for step in a b; do
  srun --exclusive -N1 -n 1 touch $step &
done
wait
""",
        {"a": "", "b": ""},
    ),
    "login shell": Example(
        """#!/bin/bash -l
#SBATCH --export=NONE
#SBATCH --get-user-env
unset SLURM_EXPORT_ENV
srun echo "[$SAMPLE]" > seen
""",
        {"seen": "[]\n"},
    ),
    "exported variables": Example(
        '#!/bin/bash\n#SBATCH --export=ALL,DEPTH=30\necho "$SAMPLE $DEPTH" > seen\n', {"seen": "it's $(lung) 30\n"}
    ),
    "modules": Example(
        "#!/bin/bash -e\n#SBATCH --time=1-00:00:00\nmodule purge\nml Python/3.11\necho ran > seen\n",
        {"seen": "ran\n"},
        "--skip-modules",
    ),
    "gpu": Example(
        """#!/bin/bash
#SBATCH --partition=gpu
#SBATCH --qos=short
#SBATCH --gres=gpu:v100:1
#SBATCH --constraint="skylake|icelake"
echo $CUDA_VISIBLE_DEVICES $SLURM_GPUS_ON_NODE > seen
""",
        {"seen": "0 1\n"},
    ),
    "scratch folder": Example(
        """#!/bin/bash
#SBATCH --time=0
work=$(mktemp -d)/$SLURM_JOB_ID
mkdir -p $work && cp "$SLURM_SUBMIT_DIR/samples.txt" $work && cd $work
wc -l < samples.txt > "$SLURM_SUBMIT_DIR/lines"
rm -r "${work%/*}"
""",
        {"lines": "3\n"},
    ),
    "working folder": Example(
        '#!/bin/bash\n#SBATCH -D sub\n#SBATCH -o out\nhead -n1 "$SLURM_SUBMIT_DIR/samples.txt"\n',
        {"sub/out": "liver\n"},
    ),
    "python": Example(
        """#!/usr/bin/env python3
#SBATCH --job-name="My Sweep"
#SBATCH --array=5
import os, sys
open("seen", "w").write(os.environ["SLURM_ARRAY_TASK_ID"] + os.environ["SAMPLE"][:2] + sys.argv[1])
""",
        {"seen": "5it--a b"},
        "-- '--a b'",
    ),
    "appending": Example(
        "#!/bin/bash\n#SBATCH --requeue -a 1-2\n#SBATCH --open-mode=append\n#SBATCH -o samples.txt\necho gut\n",
        {"samples.txt": "liver\nlung\nskin\ngut\ngut\n"},
    ),
    "whole node": Example(
        "#!/bin/bash\n#SBATCH --exclusive\n#SBATCH --mem=0\n#SBATCH -o /dev/null\necho $SLURM_MEM_PER_NODE > seen\n",
        {"seen": "8192\n"},
    ),
    "flags override": Example(
        """#!/bin/bash\r
\r
###### Resources ######\r
#SBATCH --array=1-1000 --cpus-per-task=64 --mem=500G\r
##SBATCH --nodes=4\r
echo $SLURM_ARRAY_TASK_ID $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE >> seen\r
""",
        {"seen": "7 2 100\n"},
        "--array 7 --cpus 2 --mem 100M",
    ),
    "hostile name": Example(
        """#!/bin/bash\n#SBATCH -J '$(touch x) %s `touch x`'\n#SBATCH -o -%x.log\necho "$SLURM_JOB_NAME"\n""",
        {"-$(touch x) %s `touch x`.log": "$(touch x) %s `touch x`\n"},
    ),
}
