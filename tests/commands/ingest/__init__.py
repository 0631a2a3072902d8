"""Tests of the `ingest` command."""
