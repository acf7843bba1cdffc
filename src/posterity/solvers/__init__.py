"""What to do in a known model."""
