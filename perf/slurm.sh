#!/usr/bin/env bash
#SBATCH --job-name=kloss-perf
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=00:20:00
#
# Times one GPU, then the vocabulary split over 2, 4, ... of the job's tasks, one GPU each.
#
#     sbatch [--nodes=N --partition=... --account=...] slurm.sh [kloss_perf's flags]
#
# kloss_perf must be on the PATH. Each task must see all of its node's GPUs: NCCL needs that to use
# the links between them, and Kokkos picks one by the task's number on the node.
set -euo pipefail

export OMP_PROC_BIND=spread OMP_PLACES=threads
tasks=${SLURM_NTASKS:?submit this script with sbatch}
per_node=$((tasks / SLURM_JOB_NUM_NODES))

for ((ranks = 1; ; ranks = 2 * ranks < tasks ? 2 * ranks : tasks)); do
  srun --ntasks="$ranks" --nodes=$(((ranks + per_node - 1) / per_node)) --gpu-bind=none \
    kloss_perf --benchmark_out="kloss-$SLURM_JOB_ID-$ranks.json" "$@"
  ((ranks < tasks)) || break
done
