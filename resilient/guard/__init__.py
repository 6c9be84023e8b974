"""The guard: everything that happens between a batch and an update."""
