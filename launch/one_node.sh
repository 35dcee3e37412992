#!/usr/bin/env bash
# Train on this machine, with a rank on each GPU.
#
#   launch/one_node.sh CONFIG [section.key=value ...]
#
# RANKS sets another number of ranks, on the CPU too. COMMAND runs another command than `train`.
# After a rank dies the run is restarted, at most RESTARTS times: by default 3.
set -euo pipefail
# shellcheck source=launch/restarting.sh
source "$(dirname "$(readlink -f "$0")")/restarting.sh"
launch() {
    exec torchrun --standalone --nproc-per-node "${RANKS:-gpu}" -m megatron_rl "${COMMAND:-train}" "$@"
}
restarting launch "$@"
