"""The `status` command: the contents, age and gaps of the database."""
