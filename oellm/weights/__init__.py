"""Models on disk: ours, Titan-OELLM's and Hugging Face's. Find them, read them, and export them."""
