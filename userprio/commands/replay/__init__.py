"""The `replay` command: a simulation of stored jobs under the effective or a proposed configuration."""
