"""What fitting returns."""
