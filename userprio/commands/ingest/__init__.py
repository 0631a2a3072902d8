"""The `ingest` command: stores job records, accountant snapshots and pool samples in the database."""
