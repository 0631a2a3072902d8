"""The `jobs` command: the jobs and runs that make up the usage of a period."""
