"""The job file: its keys, how they are read, and what each of them is allowed to be."""
