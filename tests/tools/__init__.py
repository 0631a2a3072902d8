"""Development tools, run as `python -m tests.tools.NAME` from the repository root."""
