"""Arrays, graphs and small pieces of algebra that know nothing of statistics."""
