"""Users' scripts, for `python -m resilient.run`. Each group of ranks meets the next of the faults in argv."""
