"""A run's data: its sources, the position from which it reads them, and its validation sets."""
