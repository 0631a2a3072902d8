"""Tests of the web pages of `report` and `usage`."""
