"""The database. This is the only package with SQL."""
