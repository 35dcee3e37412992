#!/usr/bin/env bash
# The ReTool recipe on one machine with Ascend NPUs: fine-tune, merge, then DAPO. docs/scaling.md says what it needs.
# It has never run on an NPU.
#
#   launch/retool_ascend.sh [section.key=value ...]
#
# The overrides go to both runs. RANKS is the number of NPUs, RUNS the folder for the results, and CANN_ENV the script
# that sets CANN up. Run it again and it resumes.
set -eo pipefail
# shellcheck disable=SC1090
source "${CANN_ENV:-/usr/local/Ascend/ascend-toolkit/set_env.sh}"
set -u
runs=${RUNS:-runs}
one_node=$(dirname "$(readlink -f "$0")")/one_node.sh
export RANKS=${RANKS:-8}

COMMAND=sft "$one_node" configs/retool_9b_sft.yaml "output_dir=$runs/retool_9b_sft" "$@"
[ -d "$runs/retool_9b_merged" ] || megatron-rl export "$runs/retool_9b_sft" "$runs/retool_9b_merged"
# The recipe divides its engines, and a run of it offloads its optimizer, to suit vLLM on 80 GB GPUs.
COMMAND=train "$one_node" configs/retool_9b_dapo.yaml rollout.tp=1 optimizer.offload=false "$@" \
    "model.path=$runs/retool_9b_merged" "output_dir=$runs/retool_9b_dapo"
