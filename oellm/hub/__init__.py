"""The Hugging Face hub, and the copies of its files that a machine holds."""
