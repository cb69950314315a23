"""The samplers, and the checks of their draws."""
