"""What a tokenizer's files say."""
