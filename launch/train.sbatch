#!/usr/bin/env bash
# RL on Slurm, with a rank and its engine on each GPU. By hand:
#
#   sbatch --nodes 2 launch/train.sbatch CONFIG [section.key=value ...]
#   ROLLOUT_NODES=1 sbatch --nodes 3 launch/train.sbatch CONFIG    # the last node samples, and two train
#   COMMAND=sft sbatch launch/train.sbatch CONFIG                  # or dpo, or reward-model
#
# PYTHON is the interpreter that has megatron-rl. SERVE_HOST is the address on which the rollout nodes listen.
# CONTAINER is an image for Pyxis, and MOUNTS its `from:to,...` list, which must cover the model, data and output_dir.
# After a rank dies the trainers are restarted, at most RESTARTS times: by default 3. Rollout nodes stay up meanwhile.
#
#SBATCH --job-name=megatron-rl
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# All of each node's memory. --exclusive alone gives only the site's default.
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit the run finishes its step, saves, and requeues itself.
# `B:` sends the signal to this script alone. Without it, every agent program and sandbox would get it too.
#SBATCH --signal=B:USR1@600
set -euo pipefail

export MEGATRON_RL_STOP="$PWD/.stop.$SLURM_JOB_ID"
trap 'touch "$MEGATRON_RL_STOP"' USR1
# A requeued job keeps its id, and the last attempt may have been killed before it removed the file.
rm -f "$MEGATRON_RL_STOP"

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
MASTER_ADDR=$(sinfo --noheader --nodes "${nodes[0]}" --format %o | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export MEGATRON_RL_REQUEUE="$PWD/.requeue.$SLURM_JOB_ID"
export MEGATRON_RL_STATE="$PWD/.state.$SLURM_JOB_ID"
trap 'rm -f "$MEGATRON_RL_STATE" "$MEGATRON_RL_STOP"' EXIT
# Each rank must see all of its node's GPUs.
export SLURM_GPU_BIND=none
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"

container=()
if [ -n "${CONTAINER:-}" ]; then
    container=(--container-image "$CONTAINER" --container-workdir "$PWD" --container-mounts "$PWD:$PWD${MOUNTS:+,$MOUNTS}")
fi

export TRAINER_NODES=$((${#nodes[@]} - ${ROLLOUT_NODES:-0}))
trainers=()
if [ "${ROLLOUT_NODES:-0}" -gt 0 ]; then
    set -- "$@" rollout.engine=remote
    trainers=(--relative 0 --nodes "$TRAINER_NODES" --ntasks $((TRAINER_NODES * SLURM_NTASKS_PER_NODE)))
    # One task on each node runs a server for each GPU, so it needs the CPUs of all the ranks that it stands for.
    server_cpus=()
    if [ -v SLURM_CPUS_PER_TASK ]; then
        server_cpus=(--cpus-per-task $((SLURM_CPUS_PER_TASK * SLURM_NTASKS_PER_NODE)))
    fi
    # The servers list themselves in output_dir, and end with the job.
    srun --relative "$TRAINER_NODES" --nodes "$ROLLOUT_NODES" --ntasks "$ROLLOUT_NODES" --ntasks-per-node 1 \
        --cpu-bind=none "${server_cpus[@]}" --wait 0 --kill-on-bad-exit=0 "${container[@]}" \
        "${PYTHON:-python}" -m megatron_rl serve --host "${SERVE_HOST:-0.0.0.0}" "$@" &
fi

for ((attempt = 0; ; attempt++)); do
    : >"$MEGATRON_RL_STATE"
    # Each task is a rank. torchrun would not let them outlive a signal for long enough to save.
    # A rank's engine and reward workers share its CPUs, so it must not be bound to a single core.
    # shellcheck disable=SC2016
    srun --cpu-bind=none --kill-on-bad-exit "${trainers[@]}" "${container[@]}" bash -c '
        export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
        export LOCAL_WORLD_SIZE=$((SLURM_NTASKS / TRAINER_NODES))
        exec "$@"' rank "${PYTHON:-python}" -m megatron_rl "${COMMAND:-train}" "$@" &
    # bash runs a trap at once only while it is in `wait`, which the signal then ends early.
    step=$!
    while kill -0 "$step" 2>/dev/null; do
        wait "$step" || true
    done
    status=0
    wait "$step" || status=$?
    [ "$status" != 0 ] || break
    # A run that stops with a message, such as for a mistake in its config, would only stop again.
    if [ "$attempt" -ge "${RESTARTS:-3}" ] || ! grep -q started "$MEGATRON_RL_STATE" ||
        grep -q "gave up" "$MEGATRON_RL_STATE"; then
        exit "$status"
    fi
    echo "A rank was lost. Restart $((attempt + 1)) of ${RESTARTS:-3}, from the last checkpoint." >&2
done

if [ -e "$MEGATRON_RL_REQUEUE" ]; then
    rm "$MEGATRON_RL_REQUEUE"
    scontrol requeue "$SLURM_JOB_ID"
fi
