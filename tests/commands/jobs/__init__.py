"""Tests of the `jobs` command."""
