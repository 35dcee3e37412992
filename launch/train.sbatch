#!/usr/bin/env bash
# RL on Slurm, with a rank and its engine on each GPU. By hand:
#
#   sbatch --nodes 2 launch/train.sbatch CONFIG [section.key=value ...]
#
# PYTHON is the interpreter that has megatron-rl, and COMMAND=sft fine-tunes instead.
# CONTAINER is an image for Pyxis, and MOUNTS its `from:to,...` list, which must cover the model, data and output_dir.
#
#SBATCH --job-name=megatron-rl
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit the run finishes its step, saves, and requeues itself.
#SBATCH --signal=USR1@600
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(sinfo --noheader --nodes "$first_node" --format %o | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export MEGATRON_RL_REQUEUE="$PWD/.requeue.$SLURM_JOB_ID"
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"

container=()
if [ -n "${CONTAINER:-}" ]; then
    container=(--container-image "$CONTAINER" --container-workdir "$PWD" --container-mounts "$PWD:$PWD${MOUNTS:+,$MOUNTS}")
fi

# Each task is a rank. torchrun would not let them outlive a signal for long enough to save.
# shellcheck disable=SC2016
srun --kill-on-bad-exit "${container[@]}" bash -c '
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
    export LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))
    exec "$@"' rank "${PYTHON:-python}" -m megatron_rl "${COMMAND:-train}" "$@"

if [ -e "$MEGATRON_RL_REQUEUE" ]; then
    rm "$MEGATRON_RL_REQUEUE"
    scontrol requeue "$SLURM_JOB_ID"
fi
