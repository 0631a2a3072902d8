"""HTCondor configuration files, which a worker process parses with HTCondor's library."""
