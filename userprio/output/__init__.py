"""Formatters that render a report as a table, CSV, JSON, Prometheus metrics or a chart."""
