"""The entry point of `python -m userprio`."""

from userprio.cli.main import run_cli

run_cli()
