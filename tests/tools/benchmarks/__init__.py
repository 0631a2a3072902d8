"""The benchmark and the generators of its inputs."""
