"""Watching a run: figures by layer, noticing that it diverges, finding out where, and the way back."""
