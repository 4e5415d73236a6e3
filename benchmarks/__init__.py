"""Times stagecache against other copiers, on a cloud-like origin on loopback."""


class BenchmarkError(Exception):
    """The benchmark cannot go on, or its figures could not be trusted."""
