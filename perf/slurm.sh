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
# the links between them, and Kokkos picks one by the task's number on the node. For host ranks,
# pass --gpus-per-node=0, and --ntasks-per-node and --cpus-per-task to fill a node.
set -euo pipefail

# Unless the site or you have chosen, srun would not join the tasks into one MPI job.
if grep -qE '^MpiDefault += (none|\(null\))' <<<"$(scontrol show config)" &&
  grep -q pmix <<<"$(srun --mpi=list 2>&1)"; then
  export SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmix}
fi
# Some releases of srun do not inherit this.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SRUN_CPUS_PER_TASK}
export OMP_PROC_BIND=spread OMP_PLACES=threads
tasks=${SLURM_NTASKS:?submit this script with sbatch}
per_node=$((tasks / SLURM_JOB_NUM_NODES))

for ((ranks = 1; ; ranks = 2 * ranks < tasks ? 2 * ranks : tasks)); do
  srun --ntasks="$ranks" --nodes=$(((ranks + per_node - 1) / per_node)) --gpu-bind=none \
    kloss_perf --benchmark_out="kloss-$SLURM_JOB_ID-$ranks.json" "$@"
  ((ranks < tasks)) || break
done
