#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#
#   sbatch launch/slurm.sbatch launch/train.py --steps 50
#
# srun starts one task for each rank, and init_comms reads Slurm's variables: no torchrun is needed.
set -euo pipefail
srun --kill-on-bad-exit python "$@"
