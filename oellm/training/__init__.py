"""The training loop and its step, with the checkpoints, metrics and evaluations between steps."""
