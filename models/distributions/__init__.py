"""Links, the laws of outcomes, and priors."""
