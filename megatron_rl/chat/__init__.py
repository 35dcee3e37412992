"""Messages and images become tokens here, and sampled tokens become text and tool calls."""
