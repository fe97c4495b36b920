"""Text to token files, and token files to batches. Nothing here imports torch."""
