"""The trainer: data stream, loop, checkpoints, launching and tracking around the guard."""
