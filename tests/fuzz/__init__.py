"""Seeded fuzzers for the parsers. `python -m tests.fuzz ROUNDS SEED [PARSER ...]` runs them for longer."""
