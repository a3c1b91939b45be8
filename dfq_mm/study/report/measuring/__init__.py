"""What a report measures itself, from runs' checkpoints and data, and keeps for the next one."""
