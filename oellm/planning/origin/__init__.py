"""Where a run starts, and what it takes over from there: settings, a model's shape, the use of its tokenizer."""
