"""Checks of a node, run inside the image. Unlike the rest of `cluster`, they need torch."""
