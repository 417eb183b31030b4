#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --signal=TERM@60
#SBATCH --requeue
#SBATCH --no-kill

# Runs a Troupe program under Slurm: sbatch job.sbatch PROGRAM [ARGUMENTS...]
#
# The ranks find each other from srun's variables, and share the secret in the home folder. A minute before the
# time limit they get SIGTERM, at which a training run writes a checkpoint and ends.

# Slurm leaves the other ranks alone when one dies, so that a training run can go on without it. To outlive a
# host, both the job and the step need --no-kill. This script runs on the first host, so if that
# one is lost, Slurm requeues the job.
exec srun --no-kill --kill-on-bad-exit=0 --wait=0 "$@"
