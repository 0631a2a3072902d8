"""Queries and edits of a live HTCondor pool, which a worker process performs with a timeout."""
