"""Domain rules and value types. This package uses no SQL, files, terminal or clock."""
