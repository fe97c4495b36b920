"""Token files: their format, their manifests, and finding them."""
