"""The `budget` command: the used and remaining amount of each award."""
