"""Carrying all that a job needs to a cluster that has no internet."""
