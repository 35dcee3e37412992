#!/usr/bin/env bash
# Train on this machine, with a rank on each GPU.
#
#   launch/one_node.sh CONFIG [section.key=value ...]
#
# RANKS sets another number of ranks, on the CPU too. COMMAND runs another command than `train`.
set -euo pipefail
exec torchrun --standalone --nproc-per-node "${RANKS:-gpu}" -m megatron_rl "${COMMAND:-train}" "$@"
