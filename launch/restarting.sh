# shellcheck shell=bash
# The torchrun scripts source this. `restarting LAUNCH ARGUMENTS` runs the function LAUNCH, and again after a rank has
# died, at most RESTARTS times. A run that stops with a message, such as for a mistake in its config, is not restarted.
restarting() {
    local attempt status stopping=
    MEGATRON_RL_STATE=$(mktemp)
    export MEGATRON_RL_STATE
    trap 'rm -f "$MEGATRON_RL_STATE"' EXIT
    trap 'stopping=1; kill -TERM $! 2>/dev/null || true' TERM INT HUP
    for ((attempt = 0; ; attempt++)); do
        : >"$MEGATRON_RL_STATE"
        "$@" <&0 &
        status=0
        wait $! || status=$?
        # A signal ends the first wait, and the ranks are still on their way out.
        [ -z "$stopping" ] || wait || true
        if [ "$status" = 0 ] || [ -n "$stopping" ] || [ "$attempt" -ge "${RESTARTS:-3}" ] ||
            ! grep -q started "$MEGATRON_RL_STATE" || grep -q "gave up" "$MEGATRON_RL_STATE"; then
            return "$status"
        fi
        echo "A rank was lost. Restart $((attempt + 1)) of ${RESTARTS:-3}, from the last checkpoint." >&2
    done
}
