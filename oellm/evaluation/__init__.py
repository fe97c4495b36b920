"""Validation, benchmarks and sampling."""
