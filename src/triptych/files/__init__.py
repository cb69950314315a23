"""What is written to disk: saved fits and the report."""
