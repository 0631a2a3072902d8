"""Tests of the `budget` command."""
