"""A run's files and its device: what the trainer shares with all that read a run."""
