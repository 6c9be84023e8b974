"""Runs a user's script under the elastic agent. The script knows nothing of it, so the agent does the judging."""
