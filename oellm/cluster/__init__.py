"""Cluster profiles and image building. Nothing here imports torch."""
