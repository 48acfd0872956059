#!/bin/bash
# One run on all the GPUs of a job. Its arguments are those of `lora-kit train`:
#
#   sbatch examples/train.sbatch dream --data train.jsonl --output runs/mine --batch-size 64 --parallel fsdp
#
# `lora-kit plan` says how many GPUs and hours to ask for. If the time runs out, submit the same line again.
#
#SBATCH --job-name=lora-kit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# The run saves on this signal, five minutes before the end.
#SBATCH --signal=TERM@300

export LORA_KIT_SRUN=join
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
# If the machines' names lead to a loopback or the wrong network, name the right interface:
# export GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" lora-kit train "$@" --resume
