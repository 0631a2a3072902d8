"""The `usage` command: hours, waits, efficiency and cost by group, user or job attribute."""
