"""Text corpora to token files."""
