"""Turns a script for Slurm's `sbatch` into an ArrayJob. The operator knows nothing of Slurm."""
