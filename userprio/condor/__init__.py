"""Adapters that convert HTCondor's files, configuration and live pool to core values."""
