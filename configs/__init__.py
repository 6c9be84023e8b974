"""Hydra configuration, installed as `resilient.configs`."""
