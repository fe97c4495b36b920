"""The cross-entropy of a model's head, computed so that the full logits never exist."""
