"""The parts of tools/soak.py. They use the tests' warm forks and simulated device, so tests/ must be on the path."""
