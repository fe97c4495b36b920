"""Queued runs: how they are doing, what they print, whether they continue, and how to end them."""
