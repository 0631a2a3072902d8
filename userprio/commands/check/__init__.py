"""The `check` command: errors and warnings for a group configuration."""
