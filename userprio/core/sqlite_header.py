"""The signature by which a SQLite database is recognized, also by code that must not import the store."""

SQLITE_MAGIC_BYTES = b"SQLite format 3\0"
