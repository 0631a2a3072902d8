"""Tests of the `status` command."""
