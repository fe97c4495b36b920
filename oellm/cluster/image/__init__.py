"""Building an image, and reading what one holds."""
