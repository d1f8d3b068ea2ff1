"""Arrays, caches and the executors that run a plan."""
