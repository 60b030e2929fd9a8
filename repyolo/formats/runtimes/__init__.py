"""Running each format."""
