"""`make bench`. A module here is a benchmark if it has `run(scratch)`, which yields `Result`s."""
