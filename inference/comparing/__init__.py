"""Evidence, predictive scores, rankings and sensitivity."""
