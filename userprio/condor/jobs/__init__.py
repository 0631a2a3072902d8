"""Conversion of job ads to job records."""
