"""The `report` command: the quota and usage of each group over a period."""
