"""The shipped recipes, installed as `resilient.recipes`."""
